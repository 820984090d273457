from headrace.bench.serving.client import Client
from headrace.bench.serving.soak import tool_probe_errors


def test_the_server_passes_soaks_tool_probe(chat_server, model):
    model.say(
        "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
    )
    assert tool_probe_errors(Client(chat_server[0], None, 60)) == []
