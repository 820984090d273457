"""A template's work and output are bounded, whatever it is given."""

import pytest
from text.vocabularies import byte_pairs, metadata

from headrace import limits
from headrace.errors import HeadraceError
from headrace.text.template import ChatTemplate
from headrace.text.tokenizer import Tokenizer

EVERY_PAIR = "{% for a in messages %}{% for b in messages %}{{ b.content }}{% endfor %}{% endfor %}"


def template(source):
    keys = metadata(byte_pairs(), source)
    return ChatTemplate(keys, Tokenizer(keys))


@pytest.mark.parametrize(("limit", "what"), [("TEMPLATE_STEPS", "steps"), ("TEXT_CHARACTERS", "characters")])
def test_each_rendering_has_its_own_limit(monkeypatch, limit, what):
    monkeypatch.setattr(limits, limit, 100)
    render, message = template(EVERY_PAIR).render, {"role": "user", "content": "a"}
    with pytest.raises(HeadraceError, match=f"more than the limit of 100 {what}"):
        render([message] * 11)
    assert render([message] * 10) == "a" * 100


def test_a_namespace_shows_only_what_the_template_put_in_it():
    assert (
        template(
            "{% set ns = namespace(a=1) %}{{ ns.a }}{{ ns.__class__ }}{{ ns._Namespace__attrs }}"
        ).render([])
        == "1"
    )
