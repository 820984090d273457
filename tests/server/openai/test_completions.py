"""/v1/completions, through OpenAI's client."""

import pytest


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_text_completion(sdk, model):
    model.say("é<think>b")
    whole = sdk.completions.create(model="any", prompt="abc", logprobs=1, max_tokens=4).choices[0]
    assert (model.prompt, whole.text, whole.finish_reason) == ("abc", "é<t", "length")
    assert (whole.logprobs.tokens[2:], whole.logprobs.text_offset) == (["<", "t"], [0, 1, 1, 2])

    lenient = sdk.with_options(
        _extra_kwargs={"_strict_response_validation": False}
    )  # its type wants a reason
    ids = model.tokenizer.encode("abc")
    chunks = list(lenient.completions.create(model="any", prompt=ids, echo=True, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == "abcé<think>b"
    assert (chunks[-1].choices[0].finish_reason, chunks[-1].usage.prompt_tokens) == ("stop", 3)
