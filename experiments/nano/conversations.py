"""Conversations from model-written templates, so that k3-nano learns the chat format and a few small tasks."""

import json
import random
from collections.abc import Callable
from typing import Any

from kimi_k3.text.chat import EFFORTS, Segment, render

Turns = list[dict[str, Any]]

CAPITALS = {
    "Argentina": "Buenos Aires", "Australia": "Canberra", "Brazil": "Brasília", "Canada": "Ottawa", "Chile": "Santiago",
    "China": "Beijing", "Egypt": "Cairo", "France": "Paris", "Germany": "Berlin", "Greece": "Athens",
    "India": "New Delhi", "Ireland": "Dublin", "Italy": "Rome", "Japan": "Tokyo", "Kenya": "Nairobi",
    "Mexico": "Mexico City", "Norway": "Oslo", "Peru": "Lima", "Poland": "Warsaw", "Portugal": "Lisbon",
    "Spain": "Madrid", "Sweden": "Stockholm", "Thailand": "Bangkok", "the United Kingdom": "London",
}  # fmt: skip
GREETINGS = {
    "Hello! How can I help?": ["Hi", "Hello", "hi", "hello", "Hi!", "Hello!", "Hey", "Good morning", "How are you?"],
    "I am k3-nano, a small model for testing.": ["Who are you?", "What is your name?", "What are you?"],
    "You are welcome.": ["Thanks", "Thank you!", "thanks"],
    "¡Hola! ¿En qué puedo ayudar?": ["Hola", "¡Hola!", "Buenos días"],
    "你好。有什么可以帮你的吗": ["你好", "您好", "早上好"],
}
SYSTEM_PROMPTS = ["You are a helpful assistant.", "Answer briefly.", "Be polite.", "You are k3-nano.", "Be exact."]
SKIES = ["sunny", "cloudy", "raining", "snowing", "windy", "foggy"]


def conversation(rng: random.Random, words: list[str]) -> list[Segment]:
    """One to three exchanges, under random settings. `words` supplies the text that has to be copied."""
    tools = [tool(rng) for tool in rng.sample([_weather_tool, _add_tool], rng.choice([0, 0, 0, 1, 1, 2]))]
    names = [tool["function"]["name"] for tool in tools]
    tasks: list[Callable[[random.Random, list[str]], Turns]] = [_greeting, _capital, _repeat]
    tasks += [_add_by_tool] * 3 if "add" in names else [_add]
    tasks += [_weather] * 4 if "get_weather" in names else []
    messages: Turns = [{"role": "system", "content": rng.choice(SYSTEM_PROMPTS)}] if rng.random() < 0.3 else []
    for _ in range(rng.randint(1, 2 if tools else 3)):
        messages += rng.choice(tasks)(rng, words)
    effort = rng.choice([None, None, "max", *EFFORTS])
    return render(
        messages, tools=tools, thinking=rng.random() < 0.8, thinking_effort=effort, add_generation_prompt=False
    )


def _exchange(question: str, thought: str, answer: str) -> Turns:
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "reasoning_content": thought, "content": answer},
    ]


def _with_call(question: str, thought: str, name: str, arguments: dict[str, Any], result: str, answer: str) -> Turns:
    user, assistant = _exchange(question, thought, "")
    return [
        user,
        assistant | {"tool_calls": [{"id": "1", "function": {"name": name, "arguments": arguments}}]},
        {"role": "tool", "tool_call_id": "1", "content": result},
        {"role": "assistant", "reasoning_content": "The tool has answered.", "content": answer},
    ]


def _greeting(rng: random.Random, _: list[str]) -> Turns:
    answer = rng.choice(list(GREETINGS))
    return _exchange(rng.choice(GREETINGS[answer]), "A short reply will do.", answer)


def _capital(rng: random.Random, _: list[str]) -> Turns:
    country, city = rng.choice(list(CAPITALS.items()))
    question = rng.choice(["What is the capital of {}?", "Name the capital of {}.", "What's the capital of {}?"])
    return _exchange(
        question.format(country), f"The user asks about {country}.", f"The capital of {country} is {city}."
    )


def _repeat(rng: random.Random, words: list[str]) -> Turns:
    text = " ".join(rng.choices(words, k=rng.randint(1, 4)))
    return _exchange(
        rng.choice(["Repeat: {}", "Say {}", "Repeat after me: {}"]).format(text), "I copy the words.", text
    )


def _sum_question(rng: random.Random, a: int, b: int) -> str:
    return rng.choice(["What is {} + {}?", "Add {} and {}.", "What is {} plus {}?", "{}+{}"]).format(a, b)


def _add(rng: random.Random, _: list[str]) -> Turns:
    a, b = rng.randint(0, 12), rng.randint(0, 12)
    return _exchange(_sum_question(rng, a, b), f"{a} + {b} = {a + b}.", f"It is {a + b}.")


def _add_by_tool(rng: random.Random, _: list[str]) -> Turns:
    a, b = (rng.randrange(10 ** rng.randint(1, 3)) for _ in "ab")
    return _with_call(
        _sum_question(rng, a, b), "I will call add.", "add", {"a": a, "b": b}, str(a + b), f"It is {a + b}."
    )


def _weather(rng: random.Random, words: list[str]) -> Turns:
    city = rng.choice(list(CAPITALS.values())) if rng.random() < 0.5 else rng.choice(words).title()
    question = rng.choice(["What is the weather in {}?", "What's the weather like in {}?", "Is it raining in {}?"])
    sky, degrees = rng.choice(SKIES), rng.randint(0, 39)
    result = rng.choice([f"{sky}, {degrees} C", json.dumps({"sky": sky, "celsius": degrees})])
    answer = f"It is {sky} and {degrees} C in {city}."
    return _with_call(question.format(city), "I will call get_weather.", "get_weather", {"city": city}, result, answer)


def _weather_tool(rng: random.Random) -> dict[str, Any]:
    descriptions = ["Get the weather in a city.", "The current weather", "Look up the weather for a city"]
    return _tool(rng, "get_weather", descriptions, {"city": {"type": "string"}})


def _add_tool(rng: random.Random) -> dict[str, Any]:
    number = {"type": rng.choice(["number", "integer"])}
    return _tool(rng, "add", ["Add two numbers.", "The sum of a and b"], {"a": number, "b": number})


def _tool(rng: random.Random, name: str, descriptions: list[str], properties: dict[str, Any]) -> dict[str, Any]:
    required = {"required": list(properties)} if rng.random() < 0.7 else {}
    description = {"description": rng.choice(descriptions)} if rng.random() < 0.8 else {}
    parameters = {"type": "object", "properties": properties, **required}
    return {"type": "function", "function": {"name": name, "parameters": parameters, **description}}
