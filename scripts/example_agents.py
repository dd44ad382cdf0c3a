"""Two agents that know nothing of this package. docs/agents.md has the commands that train them."""

import random
import re
from typing import Any

import agents
import openai

_GOODS = ("lamp", "chair", "kettle", "ladder", "mirror", "basket", "hammer", "carpet")


def ask_twice(row: dict[str, Any], base_url: str, api_key: str, model: str) -> float:
    """Put a word problem to the official client, and then ask for its number alone."""
    messages: list[Any] = [{"role": "user", "content": row["question"]}]
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        create = client.chat.completions.create
        thought = create(model=model, messages=messages, max_tokens=24).choices[0].message
        messages += [thought, {"role": "user", "content": "Give only the final number."}]
        reply = create(model=model, messages=messages, max_tokens=8).choices[0].message
    return float(re.findall(r"\d+", reply.content or "") == [str(row["answer"])])


async def look_up_price(seed: int, base_url: str, api_key: str, model: str) -> float:
    """Have an agent of the OpenAI Agents SDK look a price up. Each further word costs it reward."""
    rng = random.Random(seed)
    prices = {good: rng.randint(11, 99) for good in _GOODS}
    wanted = rng.choice(_GOODS)

    @agents.function_tool
    def price_of(good: str) -> str:
        """Return the price of a good."""
        return str(prices.get(good, "unknown"))

    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        policy = agents.OpenAIChatCompletionsModel(model, client)
        agent = agents.Agent(name="clerk", tools=[price_of], model=policy)
        try:
            result = await agents.Runner.run(agent, f"What does a {wanted} cost?", max_turns=2)
        except (agents.MaxTurnsExceeded, agents.ModelBehaviorError):
            return 0.0
    reply = str(result.final_output)
    return 1 / len(reply.split()) if str(prices[wanted]) in reply else 0.0
