"""OpenAI's own client, which here also checks every response against its types."""

import openai
import pytest
from server.scripted import PATIENCE


@pytest.fixture(scope="module")
def sdk(chat_server):
    with openai.OpenAI(
        base_url=f"{chat_server[0]}/v1",
        api_key="none",
        max_retries=0,
        timeout=PATIENCE,
        http_client=openai.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    ) as client:
        yield client
