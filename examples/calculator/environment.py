"""A calculator. The model may write <calc>23 * 47</calc> and end its turn; it is then told the result."""

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

CALL = re.compile(r"<calc>(.*?)</calc>", re.DOTALL)
NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")
LONGEST_SUM = 200
OPERATORS: dict[type, Callable[..., Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
}


def evaluate(node: ast.expr) -> Fraction:
    """Never `eval`: the model's text is not to be trusted, and a worker is not a sandbox."""
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        return Fraction(str(node.value))
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        return OPERATORS[type(node.op)](evaluate(node.left), evaluate(node.right))
    if isinstance(node, ast.UnaryOp) and type(node.op) in OPERATORS:
        return OPERATORS[type(node.op)](evaluate(node.operand))
    raise ValueError("only numbers, + - * / and brackets")


def calculate(text: str) -> str:
    try:
        if len(text) > LONGEST_SUM:
            raise ValueError("too long")
        value = evaluate(ast.parse(text.strip(), mode="eval").body)
        return f"Result: {value if value.denominator == 1 else float(value)}"
    except (SyntaxError, ValueError, ArithmeticError):
        return "Error: give a short sum with numbers, + - * / and brackets, and do not divide by zero."


class Calculator:
    def reset(self, answer: str) -> None:
        self.answer, self.calls = str(answer), 0

    def step(self, completion: str) -> dict[str, Any]:
        if call := CALL.search(completion):
            self.calls += 1
            return {"feedback": calculate(call[1]), "reward": 0, "calls": self.calls}
        said = [number.replace(",", "") for number in NUMBER.findall(completion)]
        return {"done": True, "reward": said[-1:] == [self.answer], "calls": self.calls}
