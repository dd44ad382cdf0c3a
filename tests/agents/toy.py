"""A task for a tiny model, and two agents for it that know nothing of this package.

A tool tells a secret letter. Half the reward is for calling it, and half for then saying it.
"""

import json

import openai

from tests.helpers import tiny

CALL = '<tool_call>{"name":"look","arguments":{}}</tool_call>'
TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}"
    "{{ '<assistant>' if m.role == 'assistant' else '<user>' }} {{ m.content }} {{ eos_token }}"
    "{% endfor %}{{ '<assistant>' if add_generation_prompt else '' }}"
)
LOOK = {
    "type": "function",
    "function": {"name": "look", "parameters": {"type": "object", "properties": {}}},
}
# Making a client takes longer than an episode here, so each episode gets a copy of one.
CLIENT = openai.OpenAI(base_url="http://127.0.0.1:1/v1", api_key="unused", max_retries=0)
ASYNC_CLIENT = openai.AsyncOpenAI(base_url="http://127.0.0.1:1/v1", api_key="unused", max_retries=0)


def save_task(folder):
    """Write the model, in which a call is one word, and return the task's options."""
    tokenizer = tiny.make_tokenizer(["a", "b", "look", CALL])
    tokenizer.chat_template = TEMPLATE
    return [
        f"model.name={tiny.save_model(folder, tokenizer=tokenizer, vocab_size=len(tokenizer))}",
        "reward.function=null",
        "algorithm=grpo",
        "kl.coef=0",
        "rollout.prompts=4",
        "rollout.samples=4",
        "rollout.max_new_tokens=1",
        f"rollout.stop={json.dumps(['</tool_call>'])}",
        "env.max_turns=2",
        "optim.lr=3e-3",
        "eval.every=0",
    ]


def with_the_client(seed, base_url, api_key, model):
    client = CLIENT.with_options(base_url=base_url, api_key=api_key)
    secret = "ab"[seed % 2]
    messages = [{"role": "user", "content": "?"}]
    for turn in range(2):
        completion = client.chat.completions.create(model=model, messages=messages, tools=[LOOK])
        reply = completion.choices[0].message
        if not reply.tool_calls:
            return (turn + (reply.content == secret)) / 2
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": secret}
        messages += [reply, result]
    return 0.0


async def with_a_framework(seed, base_url, api_key, model):
    import agents

    secret = "ab"[seed % 2]

    @agents.function_tool
    async def look() -> str:
        """Tell the secret."""
        return secret

    client = ASYNC_CLIENT.with_options(base_url=base_url, api_key=api_key)
    agent = agents.Agent(
        name="seeker", tools=[look], model=agents.OpenAIChatCompletionsModel(model, client)
    )
    try:
        result = await agents.Runner.run(agent, "?", max_turns=2)
    except (agents.MaxTurnsExceeded, agents.ModelBehaviorError):
        return 0.0
    has_looked = any(item.type == "tool_call_item" for item in result.new_items)
    return (has_looked + (result.final_output == secret)) / 2
