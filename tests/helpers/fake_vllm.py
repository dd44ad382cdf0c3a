"""A loopback server with vLLM's routes, which samples through stock transformers and peft.

Its limits, statuses and messages are those of vLLM 0.32 and 0.36.
"""

import json
import threading
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

_LOADING = threading.Lock()  # transformers patches torch while it loads


def _load(folder, adapter=None):
    with _LOADING:
        model = AutoModelForCausalLM.from_pretrained(folder)
        return PeftModel.from_pretrained(model, adapter).merge_and_unload() if adapter else model


def error(status, message):
    return status, {"error": {"message": message, "param": None, "code": status}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        self.server.requests.append((self.path, body))
        found = self.server.interfere(self.path, body) or self.server.answer(self.path, body)
        if found == "hang up":
            return
        content = json.dumps(found[1]).encode()
        self.send_response(found[0])
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *_):
        pass


class FakeVllm(ThreadingHTTPServer):
    request_queue_size = 128
    tempers = takes_effect = tells_settings = True
    takes_stacked_experts = False
    max_model_len = 4096
    max_lora_rank = 16  # None is a server without --enable-lora
    max_logprobs = 20
    max_prompts = 1024

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.requests, self.url = folder, [], f"http://127.0.0.1:{self.server_port}"
        self.interfere = lambda route, body: None
        self.restart()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    @cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(self.folder)

    def restart(self):
        self.models = {"base": _load(self.folder)}

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that gave up has closed its end."""

    def sampling_requests(self):
        return [
            body
            for route, body in self.requests
            if route == "/v1/completions" and body["logprobs"] == 0
        ]

    def answer(self, route, body):
        match route:
            case "/v1/models":
                return 200, {
                    "data": [
                        {
                            "id": n,
                            "parent": None if n == "base" else "base",
                            "root": str(self.folder),
                            "max_model_len": self.max_model_len if n == "base" else None,
                        }
                        for n in list(self.models)
                    ]
                }
            case "/server_info?config_format=json" if self.tells_settings:
                model = {"dtype": "torch.float32", "max_logprobs": self.max_logprobs}
                lora = self.max_lora_rank and {"max_lora_rank": self.max_lora_rank}
                variables = {
                    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": True,
                    "VLLM_MAX_COMPLETION_PROMPTS": self.max_prompts,
                    "VLLM_MAX_STOP_STRINGS": 4,
                }
                config = {"model_config": model, "lora_config": lora}
                return 200, {"vllm_config": config, "vllm_env": variables}
            case "/server_info?config_format=json":
                return 404, {"detail": "Not Found"}
            case "/v1/load_lora_adapter":
                return self._load_adapter(body["lora_name"], body["lora_path"], body)
            case "/v1/unload_lora_adapter" if self.models.pop(body["lora_name"], None) is None:
                return error(404, f"The lora adapter '{body['lora_name']}' cannot be found.")
            case "/collective_rpc" if self.takes_effect:
                self.models["base"] = _load(body["kwargs"]["weights_path"])
            case "/v1/completions" if fault := self._fault(body):
                return error(400, fault)
            case "/detokenize":
                return 200, {"prompt": self.tokenizer.decode(body["tokens"])}
            case "/tokenize":
                if not self.tokenizer.chat_template:
                    return error(400, "no chat template")
                chat = self.tokenizer.apply_chat_template(body["messages"], return_dict=True)
                return 200, {"tokens": chat["input_ids"]}
            case "/v1/completions" if "allowed_token_ids" in body:
                eos = self.models[body["model"]].generation_config.eos_token_id
                ends = {self.tokenizer.eos_token_id, *(eos if isinstance(eos, list) else [eos])}
                stops = not body["ignore_eos"] and body["allowed_token_ids"][0] in ends
                return 200, {"choices": [{"finish_reason": "stop" if stops else "length"}]}
            case "/v1/completions":
                if body["model"] not in self.models:
                    return error(404, f"The model `{body['model']}` does not exist.")
                choose = self._score if "prompt_logprobs" in body else self._complete
                choices = [choose(p, body) | {"index": i} for i, p in enumerate(body["prompt"])]
                return 200, {"choices": choices}
        return 200, None

    def _load_adapter(self, name, path, body):
        if name in self.models:
            return error(400, f"The lora adapter '{name}' has already been loaded.")
        config = json.loads(Path(path, "adapter_config.json").read_text())
        rank = max([config["r"], *config["rank_pattern"].values()])
        if rank > self.max_lora_rank:
            return error(
                500, f"LoRA rank {rank} is greater than max_lora_rank {self.max_lora_rank}."
            )
        is_declared = self.takes_stacked_experts and body.get("is_3d_lora_weight")
        if config["target_parameters"] and not is_declared:
            return error(500, "LoRA adapter 1 contains fused 3D MoE weights")
        self.models[name] = _load(self.folder, self.takes_effect and path)
        return 200, None

    def _fault(self, body):
        longest = max(map(len, body["prompt"])) + body["max_tokens"]
        stop = body.get("stop", [])
        faults = {
            "List should have at most 4 items": len(stop) > 4,
            "stop cannot contain an empty string.": "" in stop,
            "prompt list length exceeds the maximum": len(body["prompt"]) > self.max_prompts,
            f"This model's maximum context length is {self.max_model_len} tokens.": (
                longest > self.max_model_len
            ),
            "temperature must be in [0, 2]": not 0 <= body.get("temperature", 1) <= 2,
            "seed is out of range": not -(2**63) <= body.get("seed", 0) < 2**63,
            "logprobs is greater than max allowed": body.get("logprobs", 0) > self.max_logprobs,
        }
        return next((message for message, holds in faults.items() if holds), None)

    @torch.no_grad()
    def _score(self, prompt, body):
        """The first token has no entry, and the temperature does not apply to the others."""
        rows = self.models[body["model"]](torch.tensor([prompt])).logits[0, :-1].log_softmax(1)
        entries = [
            {str(token): {"logprob": row[token].item(), "rank": int((row >= row[token]).sum())}}
            for token, row in zip(prompt[1:], rows, strict=True)
        ]
        return {"text": "", "logprobs": None, "prompt_logprobs": [None, *entries]}

    @torch.no_grad()
    def _complete(self, prompt, body):
        model, temperature = self.models[body["model"]], body["temperature"]
        generator, tokens, picked, tops = torch.Generator().manual_seed(body["seed"]), [], [], []

        def has_stopped():
            if set(tokens[-1:]) & set(body.get("stop_token_ids", [])):
                return True
            return any(string in self.tokenizer.decode(tokens) for string in body.get("stop", []))

        while len(tokens) < body["max_tokens"] and not has_stopped():
            logits = model(torch.tensor([prompt + tokens]), use_cache=False).logits[0, -1]
            tempered = (logits / (temperature or 1)).log_softmax(0)
            tokens.append(
                int(
                    tempered.exp().multinomial(1, generator=generator)
                    if temperature
                    else logits.argmax()
                )
            )
            told = tempered if self.tempers else logits.log_softmax(0)
            picked.append(told[tokens[-1]].item())
            tops.append(
                {
                    f"token_id:{i}": told[i].item()
                    for i in told.topk(body["logprobs"]).indices.tolist()
                }
            )
        return {"token_ids": tokens, "logprobs": {"token_logprobs": picked, "top_logprobs": tops}}
