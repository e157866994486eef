"""Functions whose annotations refer to a name that is undefined at decoration time."""

import annotationlib
import datetime
import typing

import pytest

import constrain
from constrain.testing import FakeModel, call

if typing.TYPE_CHECKING:
    from fractions import Fraction


def test_returns_resolves_enclosing_class_after_its_definition():
    class Node:
        @constrain.returns(FakeModel(["3"]), int)
        def measure_distance(self, target: Node) -> str:
            return "How far?"

    assert Node().measure_distance(Node()) == 3
    assert typing.get_type_hints(Node.measure_distance) == {"target": Node, "return": int}


def test_returns_accepts_type_checking_only_name():
    @constrain.returns(FakeModel(["3"]), int)
    def round_ratio(ratio: Fraction) -> str:
        return f"Round {ratio}."

    assert round_ratio(3.2) == 3
    annotations = annotationlib.get_annotations(round_ratio, format=annotationlib.Format.STRING)
    assert annotations == {"ratio": "Fraction", "return": "int"}


def test_constraint_factory_accepts_type_checking_only_name():
    model = FakeModel(["1/2"])

    def create_constraint(ratio: Fraction):
        return constrain.choice([str(ratio)])

    @constrain.constrained(model, create_constraint)
    def repeat_ratio(ratio: Fraction):
        return model("Repeat it.")["choices"][0]["text"]

    assert repeat_ratio("1/2") == "1/2"


def test_tool_return_annotation_is_not_required_at_run_time():
    def get_rate(date: datetime.date) -> Fraction: ...

    model = FakeModel([call(get_rate, date="2026-01-02")])
    result = constrain.generate(model, constrain.tools([get_rate]), "Rate?")
    assert result.tool_calls[0].arguments == {"date": datetime.date(2026, 1, 2)}


def test_tool_parameter_with_undefined_name_is_rejected():
    def add_ratios(ratios: list[Fraction]): ...

    with pytest.raises(constrain.InvalidConstraint, match=r"add_ratios.*'Fraction' is not defined"):
        constrain.tools([add_ratios])
