import json
import random

import pytest
from text.grammars import accepts, calls_in, sample

from headrace.errors import HeadraceError
from headrace.text.grammar import from_gbnf, from_json_schema
from headrace.text.json_schema import enforceable

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
LONG = "a" * 500_000


def fits(schema, value):
    return accepts(from_json_schema(schema), json.dumps(value, ensure_ascii=False))


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def test_replies_fit_the_grammars_that_llama_cpp_makes_of_its_own_cases():
    count, wrong = 0, set()
    for ((case,),) in calls_in("test-json-schema-to-grammar.cpp", "test"):
        (status,), (name,), (schema, *_), (expected,) = case
        if status == "SUCCESS":
            count += 1
            ours, theirs = from_json_schema(json.loads(schema)), from_gbnf(expected.decode())
            texts = [sample(ours, random.Random(seed)) for seed in range(8)]
            wrong |= {name.decode().split(" (")[0] for text in texts if not accepts(theirs, text)}
    assert wrong == {
        "exotic formats",  # RFC 3339 allows a small "t" and "z", and any digits in a fraction
        "literal string with escapes",  # JSON can also spell them with \u
        "mix of allOf, anyOf and $ref",  # llama.cpp requires properties that the schema does not
        "optional props with empty name",  # llama.cpp's grammar is for an integer
        "regexp quote",  # llama.cpp leaves the quote unescaped
    }
    assert count > 70


def test_the_cases_of_llama_cpps_integration_test():
    count, wrong = 0, []
    for _, (schema,), *lists in calls_in("test-grammar-integration.cpp", "test_schema"):
        for (texts,), right in zip(lists, (True, False), strict=True):
            for text in (b"".join(text).decode() for text in texts if "std" not in text):  # not computed
                count += 1
                if right:  # ours is on one line
                    text = json.dumps(json.loads(text), ensure_ascii=False)
                if accepts(from_json_schema(json.loads(schema)), text) != right:
                    wrong.append(text)
    assert wrong == [str(10**32), "12345678900000000"]  # valid, but llama.cpp stops at 16 digits
    assert count > 200


TREE = {"properties": {"next": {"$ref": "#/$defs/a~1b"}}, "type": "object"}
CASES = {  # a schema, values that must be allowed, and values that must not
    "uniqueItems": ({"items": INTEGER, "uniqueItems": True, "maxItems": 2}, [[1, 2]], [["a"], [1, 2, 3]]),
    "propertyNames": (
        {"propertyNames": {"pattern": "^a"}, "additionalProperties": INTEGER},
        [{"a": 1}],
        [{"a": ""}],
    ),
    "oneOf objects": (
        {"oneOf": [record(a=INTEGER), record(b=STRING)]},
        [{"a": 1}, {"b": ""}],
        [{}, {"b": 1}],
    ),
    "oneOf beside properties": (
        {"properties": {"a": INTEGER, "b": STRING}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": ""}],
        [{}, {"a": ""}],
    ),
    "a discriminator": (
        record(kind={"enum": ["x", "y"]})
        | {"anyOf": [record(kind={"const": "x"}, n=INTEGER), record(kind={"const": "z"})]},
        [{"kind": "x", "n": 1}],
        [{"kind": "x"}, {"kind": "z"}, {"kind": "y", "n": 1}],
    ),
    "an unknown format": ({"type": "string", "format": "path", "maxLength": 2}, ["/a"], ["/ab", 1]),
    "uuid4": ({"format": "uuid4"}, ["6f1c0a52-3b1d-4c58-9a47-0d2e5b7c8f90"], ["a", 1]),
    "a lookahead": ({"type": "string", "pattern": r"^(?!\.)\w+$", "format": "email"}, ["a@b.org"], ["a"]),
    "a bracket in a class": ({"pattern": r"^[a[\]&&]+\[$"}, ["a[]&["], ["b["]),
    "two patterns": ({"allOf": [{"pattern": "a"}, {"pattern": "b"}]}, ["ba"], ["a", "b"]),
    "prefixItems as an object": ({"prefixItems": INTEGER}, [[], [1, 2]], [["a"]]),
    "a tuple": ({"items": [INTEGER, STRING]}, [[1, ""]], [[1], [1, "", 2], ["", 1]]),
    "a tuple with a rest": ({"prefixItems": [INTEGER], "items": STRING}, [[1], [1, "a"]], [[], [1, 2]]),
    "not, if and contains": (
        {"type": "array", "items": INTEGER, "not": {"maxItems": 0}, "contains": {"const": 1}, "if": {}},
        [[1]],
        [["a"]],
    ),
    "a condition": (
        record(a=INTEGER) | {"if": {}, "then": record(b=INTEGER)},
        [{"a": 1, "b": 2}],
        [{"b": 2}],
    ),
    "unlisted properties": (record(a=INTEGER), [{"a": 1}], [{"a": 1, "b": 2}]),
    "required alone": ({"required": ["a"]}, [{"a": [], "b": 2}], [{}]),
    "a forbidden property": ({"properties": {"a": False, "b": True}}, [{"b": 1}], [{"a": 1}]),
    "closed parts": (
        {"allOf": [record(a=INTEGER) | {"additionalProperties": False}, record(b=STRING)]},
        [{"a": 1, "b": ""}],
        [{"a": 1}],
    ),
    "patternProperties": (
        {"patternProperties": {"^a": INTEGER}, "additionalProperties": False},
        [{"ab": 1}],
        [{"b": 1}, {"a": ""}],
    ),
    "overlapping patterns": (
        record(n=INTEGER) | {"patternProperties": {"^a": {}, "b$": {}}},
        [{"n": 1, "ab": 2}],
        [{}],
    ),
    "minProperties": ({"additionalProperties": INTEGER, "minProperties": 1}, [{"a": 1}], [{}]),
    "minProperties of listed ones": (
        {"properties": dict.fromkeys("abc", INTEGER), "minProperties": 2},
        [{"a": 1, "c": 1}],
        [{"a": ""}],
    ),
    "huge bounds": ({"type": "number", "minimum": 0, "maximum": 1.7e308}, [1.5], [-1]),
    "huge counts": ({"items": {"minLength": 1, "maxLength": 2**53}, "maxItems": 2**53}, [["a"]], [[""]]),
    "malformed keywords": (
        {"type": "object", "required": True, "properties": {"a": {"type": "integer", "minimum": "1"}}},
        [{"a": 0}],
        [[]],
    ),
    "bounds in parts": (
        {"allOf": [{"type": "number", "minimum": 1}, INTEGER | {"minimum": 3}]},
        [3],
        [2, 3.5],
    ),
    "an enum and a bound": ({"type": "integer", "enum": [1, 5, "a"], "maximum": 3}, [1], [5, "a"]),
    "an enum and another part's type": ({"allOf": [{"anyOf": [{"enum": ["a"]}, {}]}, INTEGER]}, [1], ["a"]),
    "an enum of another type": ({"type": "string", "enum": [1, 2]}, [1], ["1"]),
    "a list of types": ({"type": ["string", "null"], "minLength": 1}, ["a", None], ["", 1]),
    "recursion beside keywords": (
        {"$ref": "#/$defs/a~1b", "required": ["next"], "$defs": {"a/b": TREE}},
        [{"next": {"next": {}}}],
        [{}, {"next": 1}],
    ),
    "a reference by id": ({"$id": "T", "type": "array", "items": {"$ref": "T"}}, [[[], [[]]]], [[1]]),
    "keywords as names": (record(type=INTEGER, **{"$ref": STRING}), [{"type": 1, "$ref": ""}], [{}]),
    "an old draft": (
        {
            "$schema": "http://json-schema.org/draft-04/schema#",
            "type": "integer",
            "minimum": 0,
            "exclusiveMinimum": True,
        },
        [1],
        [0],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_keyword_loosens_at_most_its_own_field(name):
    inner, fitting, others = CASES[name]
    schema = record(field=inner, count=INTEGER | {"maximum": 5}) | {"$defs": inner.get("$defs", {})}
    for each in (schema, enforceable(schema)):
        assert [value for value in fitting + others if fits(each, {"field": value, "count": 5})] == fitting
        assert not fits(each, {"field": fitting[0], "count": 6})


def test_hundreds_of_definitions_and_references_that_double():
    below = [{"$ref": f"#/$defs/{n + 1}", "type": "object"} for n in range(40)]
    definitions = {str(n): {"properties": {"a": one, "b": one}} for n, one in enumerate(below)} | {"40": {}}
    definitions |= {f"leaf{n}": record(n={"const": n}) for n in range(300)}
    options = [{"$ref": f"#/$defs/{name}"} for name in definitions if name != "40"]
    schema = {"anyOf": options[:1] + options[40:], "$defs": definitions}
    assert fits(schema, {"a": {"b": {}}})
    assert fits(schema, {"n": 299})


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "color"}, "the type 'color'"),
        ({"items": {"$ref": "#/nowhere"}}, "target of its .ref '#/nowhere'"),
        ({"$ref": "https://example.com/schema.json"}, "target of its"),
        (record(a={"allOf": [INTEGER, STRING]}), "no value fits"),
        *(
            (long | {"anyOf": [{}] * 1000}, "500,000 steps")
            for long in ({"const": LONG}, {"pattern": LONG}, {"required": [LONG]})
        ),
    ],
)
def test_what_is_refused(schema, message):
    with pytest.raises(HeadraceError, match=message):
        fits(schema, 1)
