"""Turns the TLS and SASL settings into aiokafka's arguments, and its connection errors into advice."""

import asyncio
import inspect
import os
import pkgutil
import ssl
import sys
from typing import Any

from aiokafka.abc import AbstractTokenProvider
from aiokafka.errors import KafkaConnectionError, KafkaError

from orchestrator.errors import InvalidInput
from orchestrator.settings import Settings

_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER")
_UNSUPPORTED_MECHANISM, _ILLEGAL_SASL_STATE, _AUTHENTICATION_FAILED = 33, 34, 58


def security_arguments(settings: Settings) -> dict[str, Any]:
    protocol = _choice("SECURITY_PROTOCOL", settings.kafka_security_protocol, _PROTOCOLS)
    arguments: dict[str, Any] = {"security_protocol": protocol}
    # A certificate or password that is silently unused would leave its owner believing in it.
    if protocol.endswith("SSL"):
        arguments["ssl_context"] = _tls(settings)
    elif settings.kafka_ca_file or settings.kafka_cert_file:
        raise InvalidInput(
            "A Kafka certificate is set, so set ORCHESTRATOR_KAFKA_SECURITY_PROTOCOL to SSL or SASL_SSL."
        )
    if protocol.startswith("SASL"):
        arguments |= _sasl(settings)
    elif settings.kafka_username or settings.kafka_password or settings.kafka_token_provider:
        raise InvalidInput(
            "A Kafka login is set, so set ORCHESTRATOR_KAFKA_SECURITY_PROTOCOL to SASL_SSL or SASL_PLAINTEXT."
        )
    return arguments


def explain(error: BaseException) -> str:
    """Why a connection failed, and the setting to look at."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message}). Check ORCHESTRATOR_KAFKA_CA_FILE"
    if isinstance(error, _TokenError):
        return str(error)
    code = getattr(error, "errno", None) if isinstance(error, KafkaError) else None
    if code == _AUTHENTICATION_FAILED:
        return "authentication failed. Check ORCHESTRATOR_KAFKA_USERNAME and ORCHESTRATOR_KAFKA_PASSWORD, or the token"
    if code == _UNSUPPORTED_MECHANISM:
        return "it does not offer this SASL mechanism. Check ORCHESTRATOR_KAFKA_SASL_MECHANISM"
    if code == _ILLEGAL_SASL_STATE or isinstance(error, KafkaConnectionError | ConnectionResetError | ssl.SSLError):
        return (
            "it ended the handshake. If it is running, check ORCHESTRATOR_KAFKA_SECURITY_PROTOCOL "
            "and whether it wants a client certificate"
        )
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, ConnectionRefusedError):
        return "the connection was refused. Start it, or check ORCHESTRATOR_KAFKA_SERVERS"
    return f"{error}. Check ORCHESTRATOR_KAFKA_SERVERS"


def _choice(name: str, value: str, choices: tuple[str, ...]) -> str:
    if value.upper() not in choices:
        raise InvalidInput(f"ORCHESTRATOR_KAFKA_{name} is {value!r}. Use one of {', '.join(choices)}.")
    return value.upper()


def _tls(settings: Settings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.kafka_ca_file)
    except OSError as error:
        raise InvalidInput(f"ORCHESTRATOR_KAFKA_CA_FILE is not a readable PEM file: {error}") from None
    if settings.kafka_cert_file:
        try:
            # With no password at all, OpenSSL would prompt on the terminal.
            context.load_cert_chain(
                settings.kafka_cert_file, settings.kafka_key_file, settings.kafka_key_password or ""
            )
        except OSError as error:
            raise InvalidInput(
                f"The client certificate cannot be loaded: {error}. Check ORCHESTRATOR_KAFKA_CERT_FILE, "
                "ORCHESTRATOR_KAFKA_KEY_FILE and ORCHESTRATOR_KAFKA_KEY_PASSWORD."
            ) from None
    elif settings.kafka_key_file:
        raise InvalidInput("ORCHESTRATOR_KAFKA_KEY_FILE needs ORCHESTRATOR_KAFKA_CERT_FILE.")
    return context


def _sasl(settings: Settings) -> dict[str, Any]:
    mechanism = _choice("SASL_MECHANISM", settings.kafka_sasl_mechanism, _MECHANISMS)
    if mechanism == "OAUTHBEARER":
        return {"sasl_mechanism": mechanism, "sasl_oauth_token_provider": _TokenHook(settings.kafka_token_provider)}
    if not (settings.kafka_username and settings.kafka_password):
        raise InvalidInput(f"SASL {mechanism} needs ORCHESTRATOR_KAFKA_USERNAME and ORCHESTRATOR_KAFKA_PASSWORD.")
    return {
        "sasl_mechanism": mechanism,
        "sasl_plain_username": settings.kafka_username,
        "sasl_plain_password": settings.kafka_password,
    }


class _TokenError(OSError):
    """An OSError, because aiokafka survives only those while it reconnects."""


class _TokenHook(AbstractTokenProvider):  # type: ignore[misc]
    """Calls the operator's function, plain or async, for each new connection."""

    def __init__(self, name: str | None) -> None:
        advice = "Set it to the `module:attribute` of a function that returns a token."
        if not name:
            raise InvalidInput(f"SASL OAUTHBEARER needs ORCHESTRATOR_KAFKA_TOKEN_PROVIDER. {advice}")
        if os.getcwd() not in sys.path:  # Where APP is found. Core and `migrate` load no app.
            sys.path.append(os.getcwd())
        try:
            self._hook = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise InvalidInput(f"ORCHESTRATOR_KAFKA_TOKEN_PROVIDER cannot be loaded: {error}. {advice}") from None
        if not callable(self._hook):
            raise InvalidInput(f"ORCHESTRATOR_KAFKA_TOKEN_PROVIDER is not callable. {advice}")

    async def token(self) -> str:
        try:
            token = await asyncio.to_thread(self._hook)
            if inspect.isawaitable(token):
                token = await token
        except Exception as error:
            # Its message could hold a secret.
            raise _TokenError(f"ORCHESTRATOR_KAFKA_TOKEN_PROVIDER raised {type(error).__name__}") from None
        if not isinstance(token, str):
            raise _TokenError(f"ORCHESTRATOR_KAFKA_TOKEN_PROVIDER returned {type(token).__name__}, not a string")
        return token
