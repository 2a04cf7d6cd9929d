"""Mistakes in the Kafka settings are named before anything connects."""

import pytest

from orchestrator.bus.kafka import KafkaBus
from orchestrator.bus.kafka.security import security_arguments
from orchestrator.errors import InvalidInput
from orchestrator.settings import Settings

OAUTH = {"kafka_security_protocol": "SASL_SSL", "kafka_sasl_mechanism": "OAUTHBEARER"}


def plain_hook():
    return "token"


async def async_hook():
    return "token"


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"kafka_servers": None}, "KAFKA_SERVERS"),
        ({"kafka_servers": "kafka://broker:9092"}, "KAFKA_SERVERS"),
        ({"kafka_security_protocol": "TLS"}, "SECURITY_PROTOCOL"),
        ({"kafka_password": "unused"}, "SECURITY_PROTOCOL"),
        ({"kafka_security_protocol": "SSL", "kafka_ca_file": "no-such.pem"}, "CA_FILE"),
        ({"kafka_security_protocol": "SASL_SSL"}, "USERNAME"),
        (OAUTH | {"kafka_token_provider": f"{__name__}:absent"}, "TOKEN_PROVIDER"),
    ],
)
def test_a_mistake_names_its_setting(values, named):
    with pytest.raises(InvalidInput, match=named):
        KafkaBus(Settings(**{"kafka_servers": "broker:9092"} | values))


@pytest.mark.parametrize("hook", ["plain_hook", "async_hook"])
async def test_the_token_hook_may_be_plain_or_async(hook):
    arguments = security_arguments(Settings(**OAUTH, kafka_token_provider=f"{__name__}:{hook}"))
    assert await arguments["sasl_oauth_token_provider"].token() == "token"
