"""A stand-in for the `vllm` package, which samples through stock transformers and really sleeps."""

import importlib.machinery
import tempfile
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM


class FakeLLM:
    """Asleep, it has neither weights nor a cache. `calls` lists what it was told, in order."""

    takes_effect = True

    def __init__(self, folder, **arguments):
        self.arguments = arguments
        self.llm_engine = self
        self.calls = []
        self.sampled_tokens = 0
        self._config = AutoConfig.from_pretrained(folder)
        self._model = None
        self._awake = set()
        self._requests = {}

    def sleep(self, level):
        self.calls.append(f"sleep {level}")
        self._awake.clear()
        self._model = None

    def wake_up(self, tags):
        self.calls.append(f"wake {tags[0]}")
        self._awake.update(tags)

    def collective_rpc(self, method, kwargs):
        self.calls.append(method)
        assert self._awake == {"weights"}
        weights = {name: weight.clone() for name, weight in kwargs["weights_iterator"]}
        if not self.takes_effect:
            self._model = AutoModelForCausalLM.from_config(self._config).eval()
            return
        with tempfile.TemporaryDirectory() as folder:
            self._config.save_pretrained(folder)
            save_file(weights, Path(folder, "model.safetensors"))
            self._model = AutoModelForCausalLM.from_pretrained(folder)

    def add_request(self, name, prompt, settings):
        generator = torch.Generator().manual_seed(getattr(settings, "seed", 0))
        self._requests[name] = (prompt["prompt_token_ids"], settings, generator, [], [])

    def abort_request(self, names):
        for name in names:
            del self._requests[name]

    @torch.no_grad()
    def step(self):
        assert self._awake == {"weights", "kv_cache"}
        outputs = []
        for name, (prompt, settings, generator, tokens, tops) in list(self._requests.items()):
            logits = self._model(torch.tensor([prompt + tokens])).logits[0, -1]
            logprobs = (logits / (settings.temperature or 1)).log_softmax(0)
            token = int(logits.argmax())
            if settings.temperature:
                token = int(logprobs.exp().multinomial(1, generator=generator))
            told = [token, *logprobs.topk(settings.logprobs).indices.tolist()]
            tokens.append(token)
            tops.append({i: SimpleNamespace(logprob=logprobs[i].item()) for i in told})
            self.sampled_tokens += 1
            is_stop = token in getattr(settings, "stop_token_ids", ())
            is_finished = is_stop or len(tokens) == settings.max_tokens
            if is_finished:
                del self._requests[name]
            if settings.output_kind == "delta":
                completion = SimpleNamespace(token_ids=tokens[-1:], logprobs=tops[-1:])
            elif is_finished:
                completion = SimpleNamespace(token_ids=tokens, logprobs=tops)
            else:
                continue
            outputs.append(
                SimpleNamespace(request_id=name, outputs=[completion], finished=is_finished)
            )
        return outputs


def fake_package():
    """Return a module to put in `sys.modules`. Its `engines` are those that have been made."""
    package = ModuleType("vllm")
    package.__spec__ = importlib.machinery.ModuleSpec("vllm", None)
    package.engines = []

    def make_engine(folder, **arguments):
        package.engines.append(FakeLLM(folder, **arguments))
        return package.engines[-1]

    package.LLM = make_engine
    package.SamplingParams = SimpleNamespace
    kinds = SimpleNamespace(DELTA="delta", FINAL_ONLY="final")
    package.sampling_params = SimpleNamespace(RequestOutputKind=kinds)
    return package
