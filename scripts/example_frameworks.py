"""A tool loop and a structured answer in three frameworks, with only the address and key changed.

A tool loop earns half for looking a price up, and the rest for saying it briefly. A structured
answer earns more the nearer it is to a product. docs/results.md has the command that trains them.
"""

import random
from typing import Any

import agents
import pydantic_ai
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

PRICE_QUESTION = "What does the lamp cost?"


class Product(BaseModel):
    product: int = Field(ge=0, le=9999)


class Task:
    """What one episode is asked, and what it earns."""

    def __init__(self, seed: int) -> None:
        self.number = random.Random(seed).randint(11, 99)
        self.product_question = f"What is {self.number} times 67?"
        self.has_looked = False

        def lamp_price() -> str:
            """Return the price of the lamp."""
            self.has_looked = True
            return str(self.number)

        self.tools: list[Any] = [lamp_price]

    def score_price(self, reply: str) -> float:
        return (self.has_looked + (str(self.number) in reply) / max(len(reply.split()), 1)) / 2

    def score_product(self, answer: Any) -> float:
        return 100 / (100 + abs(answer.product - self.number * 67))


async def _run_sdk(agent: agents.Agent, question: str, base_url: str, api_key: str) -> Any:
    provider = agents.OpenAIProvider(base_url=base_url, api_key=api_key)
    config = agents.RunConfig(model_provider=provider)
    return (await agents.Runner.run(agent, question, run_config=config)).final_output


async def sdk_tools(seed: int, base_url: str, api_key: str) -> float:
    task = Task(seed)
    agent = agents.Agent(name="clerk", tools=[agents.function_tool(each) for each in task.tools])
    try:
        return task.score_price(await _run_sdk(agent, PRICE_QUESTION, base_url, api_key))
    except agents.AgentsException:  # The policy called an unknown tool, or did not stop.
        return 0.0


async def sdk_structure(seed: int, base_url: str, api_key: str) -> float:
    task = Task(seed)
    agent = agents.Agent(name="judge", output_type=Product)
    return task.score_product(await _run_sdk(agent, task.product_question, base_url, api_key))


def langchain_tools(seed: int, base_url: str, api_key: Any, model: str) -> float:
    task = Task(seed)
    agent = create_agent(ChatOpenAI(model=model, base_url=base_url, api_key=api_key), task.tools)
    state = agent.invoke({"messages": [{"role": "user", "content": PRICE_QUESTION}]})
    return task.score_price(state["messages"][-1].text)


def langchain_structure(seed: int, base_url: str, api_key: Any, model: str) -> float:
    task = Task(seed)
    policy = ChatOpenAI(model=model, base_url=base_url, api_key=api_key)
    return task.score_product(policy.with_structured_output(Product).invoke(task.product_question))


async def pydantic_tools(seed: int, base_url: str, api_key: str, model: str) -> float:
    task = Task(seed)
    policy = OpenAIResponsesModel(model, provider=OpenAIProvider(base_url, api_key))
    try:
        result = await pydantic_ai.Agent(policy, tools=task.tools).run(PRICE_QUESTION)
    except pydantic_ai.UnexpectedModelBehavior:
        return 0.0
    return task.score_price(result.output)


async def pydantic_structure(seed: int, base_url: str, api_key: str, model: str) -> float:
    task = Task(seed)
    policy = OpenAIResponsesModel(model, provider=OpenAIProvider(base_url, api_key))
    result = await pydantic_ai.Agent(policy, output_type=Product).run(task.product_question)
    return task.score_product(result.output)
