from headrace.bench.servers.client import Client
from headrace.bench.servers.soak import tool_faults


def test_the_server_passes_soaks_tool_probe(chat_server, model):
    model.say(
        "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
    )
    assert tool_faults(Client(chat_server[0], None, 60)) == []
