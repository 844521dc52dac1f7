"""Twenty schemas, whose values are all short."""


def record(**fields):
    return {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}


def array(items, **more):
    return {"type": "array", "items": items, "maxItems": 3} | more


WORD = {"type": "string", "maxLength": 6}
SMALL = {"type": "integer", "minimum": -20, "maximum": 300}
SCHEMAS = [
    record(name=WORD, age=SMALL),
    record(name=WORD, age=SMALL) | {"required": ["age"]},
    record(),
    record(flag={"type": "boolean"}, nothing={"type": "null"}),
    record(colour={"enum": ["red", "007", 'a "b"', "猫"]}),
    record(mixed={"enum": [1, "1", None, [2]]}),
    record(fixed={"const": {"a": 1}}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}),
    record(id={"type": "string", "format": "uuid"}),
    record(text={"type": "string", "minLength": 3, "maxLength": 5}),
    record(step={"type": "integer", "multipleOf": 7, "exclusiveMinimum": 0, "maximum": 999}),
    record(maybe={"anyOf": [SMALL, {"type": "null"}]}),
    record(either={"anyOf": [WORD, SMALL, array(SMALL)]}),
    record(words=array(WORD, minItems=2)),
    record(grid=array(array(SMALL))),
    record(pair={"type": "array", "prefixItems": [WORD, SMALL], "items": False, "minItems": 2}),
    record(inner=record(deeper=record(value=SMALL))),
    record(home={"$ref": "#/$defs/place"}, work={"$ref": "#/$defs/place"})
    | {"$defs": {"place": record(x=SMALL)}},
    record(
        pet={"oneOf": [record(kind={"const": "cat"}, lives=SMALL), record(kind={"const": "dog"}, name=WORD)]}
    ),
]


# Random schemas, each with a value that is meant to fit it. A part that overlaps may spoil that.

TEXTS = [
    "",
    "a",
    "José",
    "a/b",
    'say "hi"\\',
    "猫🙂",
    "x\ny",
    "12",
    "true",
    "#include <functional>",
    " a ",
    "\x1b",
]
KEYS = ["a", "b", "path", "é", "x/y", "type", "$ref", "skip"]
NUMBERS = [0, 1, -1, 7, 10, 99, 100, -250, 0.5, -0.5, 0.05, 0.125, 9.99, -12.001, 2**53 + 1, -(2**63), 10**19]
PATTERNS = {
    r"^[A-Z]{2}-\d{3}$": "AB-123",
    r"^\w+(\.\w+)?$": "a_1.b",
    r"^Jos.$": "José",
    r"b|^c$": "abba",
    r"^[^\s,]{1,4}$": '猫/"',
    r"^(x|)y*?$": "yy",
}


def random_object(rng, definitions, depth=0):
    """`definitions` gets the parts that are referred to."""
    fields = {key: random_schema(rng, definitions, depth + 1) for key in rng.sample(KEYS, rng.randrange(4))}
    required = [key for key in fields if rng.random() < 0.6]
    schema = record(**{key: part for key, (part, _) in fields.items()}) | {"required": required}
    value = {key: each for key, (_, each) in fields.items() if key in required or rng.random() < 0.5}
    if rng.random() < 0.3:
        others, value["z9"] = random_schema(rng, definitions, depth + 1)
        others = others or {"type": "array"}  # in the XML format, a parameter with no schema is a text
        schema |= rng.choice([{"additionalProperties": others}, {"patternProperties": {r"^z\d$": others}}])
    if rng.random() < 0.2:
        schema |= rng.choice([{"minProperties": len(value)}, {"maxProperties": len(value)}])
    if rng.random() < 0.2:
        schema["propertyNames"] = rng.choice(
            [{"maxLength": 4}, {"enum": [*value, "b"]}, {"pattern": "^(?!x)"}]
        )
    return schema, value


def random_pattern(rng, depth=0):
    """A regex over "ab.", with look-aheads and `$` anywhere but under a repetition."""
    pieces = []
    for _ in range(rng.randrange(1, 4)):
        if depth < 2 and rng.random() < 0.4:
            opening, ending = rng.choice([("(?=", ")"), ("(?!", ")"), ("(", ")"), ("(?:", ")?")])
            branches = [random_pattern(rng, depth + 1) for _ in range(rng.randrange(1, 3))]
            pieces.append(opening + "|".join(branches) + ending)
        else:
            pieces.append(
                rng.choice(["a", "b", ".", r"\.", "[ab]"]) + rng.choice(["", "", "*", "?", "{1,2}"])
            )
    return "".join(pieces) + "$" * (rng.random() < 0.25)


def _random_number(rng):
    value = rng.choice(NUMBERS)
    schema = {"type": rng.choice(["integer", "number"]) if isinstance(value, int) else "number"}
    for inclusive, exclusive, sign in (
        ("minimum", "exclusiveMinimum", -1),
        ("maximum", "exclusiveMaximum", 1),
    ):
        bound = rng.choice([each for each in NUMBERS if sign * each >= sign * value])
        if rng.random() < 0.7:
            schema[exclusive if bound != value and rng.random() < 0.5 else inclusive] = bound
    if abs(value) < 1000 and rng.random() < 0.2:
        schema |= {"multipleOf": rng.choice([step for step in (1, 5, 7, 0.25) if value % step == 0] or [0.5])}
        schema |= {"minimum": -5000, "maximum": 5000} if rng.random() < 0.5 else {}
    return schema, value


def _random_text(rng):
    text, pattern = rng.choice(TEXTS), rng.choice(list(PATTERNS))
    keywords, value = rng.choice(
        [
            ({}, text),
            ({"minLength": rng.randint(0, len(text)), "maxLength": len(text) + rng.randrange(2)}, text),
            ({"pattern": pattern}, PATTERNS[pattern]),
            ({"pattern": pattern, "maxLength": 6}, PATTERNS[pattern]),
            ({"format": "date"}, "2024-02-29"),
        ]
    )
    return {"type": rng.choice(["string", ["string", "null"]])} | keywords, value


def random_schema(rng, definitions, depth=0):
    kinds = ["number", "number", "text", "text", "enum", "plain"]
    kind = rng.choice(kinds + ["object", "array", "set", "choice", "both", "reference"] * (depth < 3))
    if kind in ("number", "text"):
        return _random_number(rng) if kind == "number" else _random_text(rng)
    if kind == "enum":
        values = rng.sample(rng.choice([TEXTS, [*TEXTS, *NUMBERS, None, True, [1, "a"], {"a": [None]}]]), 3)
        return rng.choice(
            [{"enum": values}, {"const": values[0]}, {"enum": values, "const": values[0]}]
        ), values[0]
    if kind == "plain":
        return rng.choice(
            [({"type": "boolean"}, True), ({"type": "null"}, None), ({}, [1.5e300, {"é": "/"}])]
        )
    if kind == "object":
        return random_object(rng, definitions, depth)
    (first, value), (second, other) = (random_schema(rng, definitions, depth + 1) for _ in range(2))
    if kind == "array":
        values = [value] + [other] * rng.randrange(3)
        return array(second, prefixItems=[first], minItems=rng.randint(0, len(values))), values
    if kind == "set":
        values = rng.sample([*TEXTS, 1, True, None, [1]], 4)
        items = rng.choice([{"enum": values}, {}])
        return array(items, uniqueItems=True, minItems=rng.randrange(3)), values[: rng.randrange(2, 4)]
    if kind == "choice":
        return {rng.choice(["anyOf", "oneOf"]): [first, second]}, rng.choice([value, other])
    if kind == "both":
        return {"allOf": [first, {"anyOf": [second, {"const": value}]}]}, value
    definitions[name := f"d{len(definitions)}"] = first
    beside = rng.choice(
        [{}, {"anyOf": [second, first]}, {"if": second, "then": {"const": value}}][: 2 + depth % 2]
    )
    return {"$ref": f"#/$defs/{name}"} | beside, value
