# Sourced by the other scripts: makes .venv and installs the project into it, unless that is done.
# With RLHF_PYTHON set, they use that interpreter's environment as it is, and need no network.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python="$root/.venv/bin/python"
wanted=$(cat "$root/pyproject.toml" "$root/constraints.txt" <(echo "$root") | cksum)

if [[ -n "${RLHF_PYTHON:-}" ]]; then
  python=$RLHF_PYTHON
  export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"
elif [[ "$(cat "$root/.venv/installed" 2>/dev/null)" != "$wanted" ]]; then
  if [[ ! -x "$python" ]]; then
    "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
      echo "rlhf needs Python 3.11 or newer. Name one with PYTHON=/path/to/python." >&2
      exit 2
    }
    "${PYTHON:-python3}" -m venv "$root/.venv"
  fi
  echo "Installing into $root/.venv. This happens once, and takes a few minutes." >&2
  "$python" -m pip install --quiet --constraint "$root/constraints.txt" --editable "$root[dev]" >&2
  echo "$wanted" > "$root/.venv/installed"
fi
