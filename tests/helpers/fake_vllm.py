"""A loopback server with vLLM's routes, which samples through stock transformers and peft."""

import json
import threading
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

_LOADING = threading.Lock()  # transformers patches torch while it loads


def _load(folder, adapter=None):
    with _LOADING:
        model = AutoModelForCausalLM.from_pretrained(folder)
        return PeftModel.from_pretrained(model, adapter).merge_and_unload() if adapter else model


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
    tempers = takes_effect = True
    max_model_len = None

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
                            "max_model_len": self.max_model_len,
                        }
                        for n in list(self.models)
                    ]
                }
            case "/server_info?config_format=json":
                return 200, {"vllm_config": {"model_config": {"dtype": "torch.float32"}}}
            case "/v1/load_lora_adapter":
                self.models[body["lora_name"]] = _load(
                    self.folder, self.takes_effect and body["lora_path"]
                )
            case "/v1/unload_lora_adapter":
                del self.models[body["lora_name"]]
            case "/collective_rpc" if self.takes_effect:
                self.models["base"] = _load(body["kwargs"]["weights_path"])
            case "/detokenize":
                return 200, {"prompt": self.tokenizer.decode(body["tokens"])}
            case "/tokenize":
                if not self.tokenizer.chat_template:
                    return 400, {"error": "no chat template"}
                chat = self.tokenizer.apply_chat_template(body["messages"], return_dict=True)
                return 200, {"tokens": chat["input_ids"]}
            case "/v1/completions" if "allowed_token_ids" in body:
                eos = self.models[body["model"]].generation_config.eos_token_id
                ends = {self.tokenizer.eos_token_id, *(eos if isinstance(eos, list) else [eos])}
                stops = not body["ignore_eos"] and body["allowed_token_ids"][0] in ends
                return 200, {"choices": [{"finish_reason": "stop" if stops else "length"}]}
            case "/v1/completions":
                if body["model"] not in self.models:
                    return 404, {"error": "no such model"}
                choose = self._score if "prompt_logprobs" in body else self._complete
                choices = [choose(p, body) | {"index": i} for i, p in enumerate(body["prompt"])]
                return 200, {"choices": choices}
        return 200, None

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
        while len(tokens) < body["max_tokens"] and not set(tokens[-1:]) & set(
            body.get("stop_token_ids", [])
        ):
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
