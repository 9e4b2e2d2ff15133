"""What each error means. The first row that matches decides, so the particular stands before the general.

To teach the classifier an error, add a row here and a case to `tests/retries/corpus`.
"""

from __future__ import annotations

from .facts import Facts
from .row import Effect, Row

TRANSIENT, SYSTEMIC = True, False
NOT_APPLIED, IF_REJECTED = Effect.NONE, Effect.NONE_IF_REJECTED

_NO_MONEY = (
    "free trial quota", "usage quota", "usage limit", "spend limit", "spending limit", "spending cap",
    "credit balance", "credits are depleted", "insufficient balance", "free-models-per-day",
)  # fmt: skip
# How psycopg, and then psycopg2, begin the message of a failure to connect.
_NO_CONNECTION = (
    "connection failed", "connection is bad", "failed to resolve host",
    "connection to server at", "connection to server on", "could not connect to server",
)  # fmt: skip

# fmt: off
MODELS = (
    Row("timeout", TRANSIENT, types="langgraph.NodeTimeoutError"),
    Row("bad_reply", TRANSIENT, types="""
        langchain_core.OutputParserException langchain.StructuredOutputValidationError
        langchain.MultipleStructuredOutputsError"""),
    # `with_structured_output` lets Pydantic's own error through.
    Row("bad_reply", TRANSIENT, types="pydantic_core.ValidationError",
        through=("langchain_core.output_parsers", "openai.lib._parsing", "anthropic.lib._parse")),
    # A stream that a gateway closed cleanly, but in the middle of a chunk or before the first.
    Row("bad_reply", TRANSIENT, types="json.JSONDecodeError",
        through=("openai._streaming", "anthropic._streaming", "ollama._client")),
    Row("bad_reply", TRANSIENT, types="google.UnknownApiResponseError"),
    Row("bad_reply", TRANSIENT, types="builtins.ValueError", starts=(
        "no generation chunks were returned", "no generations found in stream",
        "no data received from ollama stream")),
    Row("too_large", SYSTEMIC, IF_REJECTED, types="langchain_core.ContextOverflowError"),
    Row("too_large", SYSTEMIC, types="openai.LengthFinishReasonError"),
    Row("declined", SYSTEMIC, types="langchain_core.ModelRefusalError openai.ContentFilterFinishReasonError"),
)

PROVIDERS = (
    # Money and size, which often arrive as a 429.
    Row("quota", SYSTEMIC, IF_REJECTED, codes="""
        insufficient_quota credit_balance_exhausted billing_not_active billing_hard_limit_reached
        usage_limit_exceeded usage_limit_reached organization_usage_limit_exceeded session_budget_exceeded
        organization_spend_limit_exceeded project_spend_limit_exceeded api_key_spend_limit_exceeded
        billing_error contract_spend_limit_reached enforced_spend_limit_reached
        linked_organization_spend_limit_reached linked_billing_required
        SetLimitExceeded AccountOverdueError ServiceQuotaExceededException quota:per-day"""),
    Row("quota", SYSTEMIC, IF_REJECTED, statuses={402}),
    Row("quota", SYSTEMIC, IF_REJECTED, statuses={400, 429}, phrases=_NO_MONEY),
    Row("quota", SYSTEMIC, IF_REJECTED, codes="QuotaExceeded rate_limit_error", phrases=_NO_MONEY),
    Row("quota", SYSTEMIC, IF_REJECTED, codes="ThrottlingException", phrases=("tokens per day",)),
    Row("too_large", SYSTEMIC, IF_REJECTED, codes="context_length_exceeded request_too_large"),
    Row("too_large", SYSTEMIC, IF_REJECTED, statuses={429}, phrases=("request too large",)),
    Row("too_large", SYSTEMIC, IF_REJECTED, codes="rate_limit_exceeded", phrases=("request too large",)),
    Row("too_large", SYSTEMIC, types="ollama.ResponseError", phrases=("requires more system memory",)),

    Row("server_advice", SYSTEMIC, IF_REJECTED, codes="x-should-retry:false"),
    Row("server_advice", TRANSIENT, codes="x-should-retry:true", statuses={501}),
    Row("unsupported", SYSTEMIC, statuses={501}),

    # Codes that mean the same at any status: AWS throttles on 400, and a stream fails on 200.
    Row("rate_limit", TRANSIENT, IF_REJECTED, codes="""
        Throttling ThrottlingException ThrottledException RequestThrottled RequestThrottledException
        TooManyRequestsException ProvisionedThroughputExceededException RequestLimitExceeded
        BandwidthLimitExceeded LimitExceededException SlowDown EC2ThrottledException
        rate_limit_exceeded rate_limit_error rateLimitExceeded userRateLimitExceeded too_many_requests
        TooManyRequests"""),
    Row("overloaded", TRANSIENT, IF_REJECTED, codes="""
        overloaded_error server_overloaded server_is_overloaded flex_unavailable ServerOverloaded
        ModelNotReadyException ServiceUnavailableException service_unavailable_error"""),
    Row("busy", TRANSIENT, codes="PriorRequestNotComplete TransactionInProgressException"),
    # Google's two kinds of 409: "aborted" lost a race, and "already exists" will stay so.
    Row("busy", TRANSIENT, types="google.Aborted"),
    Row("busy", TRANSIENT, statuses={409}, codes="ABORTED"),
    Row("timeout", TRANSIENT, codes="""
        RequestTimeout RequestTimeoutException ModelTimeoutException timeout_error"""),
    Row("server_error", TRANSIENT, codes="""
        server_error internal_server_error InternalServerException InternalServiceError
        ModelStreamErrorException"""),
    # Errors in mid-stream that say no more than "the server failed".
    Row("server_error", TRANSIENT, statuses={None}, codes="api_error internal_error"),
    Row("server_error", TRANSIENT, statuses={None}, types="ollama.ResponseError"),
    Row("bad_request", SYSTEMIC, statuses={None}, codes="""
        invalid_request_error invalid_prompt ValidationException"""),
)

STATUSES = (
    # aiohttp reports a reply that it cannot parse as status 400, which no server sent.
    Row("connection_lost", TRANSIENT, types="aiohttp.ClientResponseError", raised_by="ClientResponse.start"),
    Row("timeout", TRANSIENT, statuses={408, 504}),
    Row("rate_limit", TRANSIENT, IF_REJECTED, statuses={429}),
    Row("overloaded", TRANSIENT, statuses={503, 529}),
    Row("server_error", TRANSIENT, statuses=range(500, 600)),
    Row("server_advice", TRANSIENT, IF_REJECTED, codes="x-should-retry:true", statuses=range(300, 500)),
    Row("auth", SYSTEMIC, IF_REJECTED, statuses={401, 403, 407}),
    Row("too_large", SYSTEMIC, IF_REJECTED, statuses={413}),
    Row("bad_request", SYSTEMIC, IF_REJECTED, statuses=range(300, 500)),
)

SQL = (
    # 40003 is "statement completion unknown".
    Row("connection_lost", TRANSIENT, codes="sqlstate:40003"),
    Row("connect_failed", TRANSIENT, NOT_APPLIED, codes="sqlstate:57P03"),
    # Class 08 comes with a SQLSTATE only over a connection that was open, so it proves nothing.
    Row("connection_lost", TRANSIENT, codes="""
        sqlstate:08 sqlstate:57P01 sqlstate:57P02 sqlstate:57P05 sqlstate:25P03 sqlstate:25P04"""),
    Row("busy", TRANSIENT, NOT_APPLIED, codes="""
        sqlstate:40 sqlstate:53300 sqlstate:55P03 sqlite:BUSY sqlite:LOCKED"""),
    Row("busy", TRANSIENT, NOT_APPLIED, types="sqlite3.OperationalError",
        starts=("database is locked", "database table is locked")),
    Row("cancelled", SYSTEMIC, NOT_APPLIED, codes="sqlstate:57014", phrases=("due to user request",)),
    Row("timeout", TRANSIENT, NOT_APPLIED, codes="sqlstate:57014"),
    Row("auth", SYSTEMIC, NOT_APPLIED, codes="sqlstate:28 sqlstate:42501"),
    Row("bad_request", SYSTEMIC, NOT_APPLIED, codes="""
        sqlstate:0A sqlstate:21 sqlstate:22 sqlstate:23 sqlstate:25 sqlstate:2B sqlstate:3D sqlstate:3F
        sqlstate:42 sqlstate:44 sqlstate:54 sqlstate:55 sqlstate:P0
        sqlite:CONSTRAINT sqlite:ERROR sqlite:MISMATCH sqlite:READONLY sqlite:CANTOPEN sqlite:TOOBIG"""),
    Row("database_fault", SYSTEMIC, codes="""
        sqlstate:53 sqlstate:57 sqlstate:58 sqlstate:F0 sqlstate:XX
        sqlite:FULL sqlite:IOERR sqlite:CORRUPT sqlite:NOTADB"""),
    Row("busy", TRANSIENT, NOT_APPLIED, types="""
        psycopg_pool.PoolTimeout psycopg_pool.TooManyRequests sqlalchemy.TimeoutError"""),
    Row("bad_request", SYSTEMIC, NOT_APPLIED, types="psycopg_pool.PoolClosed"),

    # libpq gives no SQLSTATE for a failure to connect, nor for a connection that breaks.
    Row("connect_failed", TRANSIENT, NOT_APPLIED, types="psycopg.ConnectionTimeout"),
    Row("auth", SYSTEMIC, NOT_APPLIED, types="psycopg.OperationalError", starts=_NO_CONNECTION, phrases=(
        "authentication failed", "no password supplied", "pg_hba.conf", "not permitted to log in",
        "permission denied for database")),
    Row("tls", SYSTEMIC, NOT_APPLIED, types="psycopg.OperationalError", starts=_NO_CONNECTION, phrases=(
        "certificate", "server does not support ssl")),
    Row("bad_address", SYSTEMIC, NOT_APPLIED, types="psycopg.OperationalError", starts=_NO_CONNECTION,
        phrases=('" does not exist', "name or service not known", "nodename nor servname", "bad: invalid ")),
    Row("connect_failed", TRANSIENT, NOT_APPLIED, types="psycopg.OperationalError", starts=_NO_CONNECTION),
    Row("connection_lost", TRANSIENT, types="psycopg.OperationalError", codes="sqlstate:none",
        phrases=("connection", "consuming input failed", "ssl syscall")),
    Row("connection_lost", TRANSIENT, types="sqlalchemy.DisconnectionError"),
)

REDIS = (
    # The first two subclass redis's ConnectionError.
    Row("auth", SYSTEMIC, NOT_APPLIED, types="""
        redis.AuthenticationError redis.AuthorizationError redis.NoPermissionError"""),
    Row("busy", TRANSIENT, NOT_APPLIED, types="""
        redis.BusyLoadingError redis.MaxConnectionsError redis.MaxClientsReachedError redis.TryAgainError
        redis.ClusterDownError redis.ReadOnlyError"""),
    Row("busy", TRANSIENT, NOT_APPLIED, types="redis.ResponseError", starts=("busy redis is busy",)),
    Row("busy", TRANSIENT, NOT_APPLIED, types="redis.WatchError", starts=("watched variable changed",)),
    Row("bad_request", SYSTEMIC, NOT_APPLIED, types="redis.ResponseError"),
    Row("connect_failed", TRANSIENT, NOT_APPLIED, types="redis.ConnectionError redis.TimeoutError",
        phrases=(" connecting to ",), vague=True),
    Row("timeout", TRANSIENT, types="redis.TimeoutError"),
    Row("connection_lost", TRANSIENT, types="redis.ConnectionError redis.WatchError"),
)

NETWORK = (
    Row("tls", SYSTEMIC, NOT_APPLIED, types="""
        ssl.SSLCertVerificationError aiohttp.ClientConnectorCertificateError
        aiohttp.ServerFingerprintMismatch"""),
    Row("connection_lost", TRANSIENT, types="ssl.SSLEOFError ssl.SSLZeroReturnError ssl.SSLSyscallError"),
    Row("connection_lost", TRANSIENT, types="ssl.SSLError", codes="""
        UNEXPECTED_EOF_WHILE_READING DECRYPTION_FAILED_OR_BAD_RECORD_MAC SSLV3_ALERT_BAD_RECORD_MAC"""),
    Row("tls", SYSTEMIC, NOT_APPLIED, types="aiohttp.ClientSSLError", vague=True),
    Row("tls", SYSTEMIC, types="ssl.SSLError"),
    Row("tls", SYSTEMIC, types="requests.SSLError urllib3.SSLError botocore.SSLError", vague=True),

    Row("bad_address", SYSTEMIC, NOT_APPLIED, types="""
        httpx.InvalidURL httpx.UnsupportedProtocol requests.InvalidURL requests.MissingSchema
        requests.InvalidSchema urllib3.LocationValueError aiohttp.InvalidURL aiohttp.NonHttpUrlClientError
        http.InvalidURL"""),
    Row("connect_failed", TRANSIENT, NOT_APPLIED, types="socket.gaierror", codes="errno:EAI_AGAIN"),
    Row("bad_address", SYSTEMIC, NOT_APPLIED, types="socket.gaierror"),
    # These types are also raised after sending; only a bad header is sure to come before.
    Row("bad_request", SYSTEMIC, NOT_APPLIED, types="httpx.LocalProtocolError requests.InvalidHeader",
        phrases=("illegal header", "in header")),
    Row("bad_request", SYSTEMIC, types="httpx.LocalProtocolError"),
    Row("bad_request", SYSTEMIC, NOT_APPLIED, types="botocore.ParamValidationError"),
    Row("auth", SYSTEMIC, NOT_APPLIED, types="botocore.NoCredentialsError"),
    Row("auth", SYSTEMIC, NOT_APPLIED, types="httpx.ProxyError builtins.OSError",
        starts=("403 ", "407 ", "tunnel connection failed: 403", "tunnel connection failed: 407"),
        through=("httpx", "http.client", "urllib3")),

    # urllib3's NewConnectionError subclasses its ConnectTimeoutError.
    Row("connect_failed", TRANSIENT, NOT_APPLIED, vague=True, types="""
        httpx.ConnectError urllib3.NewConnectionError aiohttp.ClientConnectorError
        botocore.EndpointConnectionError"""),
    Row("connect_failed", TRANSIENT, NOT_APPLIED, types="""
        builtins.ConnectionRefusedError httpx.ConnectTimeout requests.ConnectTimeout
        urllib3.ConnectTimeoutError aiohttp.ConnectionTimeoutError botocore.ConnectTimeoutError"""),
    # asyncio tried each address of the host.
    Row("connect_failed", TRANSIENT, NOT_APPLIED, types="builtins.OSError", starts=("multiple exceptions: ",),
        through=("asyncio.base_events",)),
    Row("busy", TRANSIENT, NOT_APPLIED, types="httpx.PoolTimeout urllib3.EmptyPoolError"),
    Row("timeout", TRANSIENT, types="""
        builtins.TimeoutError httpx.TimeoutException requests.Timeout urllib3.TimeoutError
        botocore.ReadTimeoutError subprocess.TimeoutExpired"""),
    Row("connection_lost", TRANSIENT, types="""
        builtins.ConnectionResetError builtins.ConnectionAbortedError builtins.BrokenPipeError
        http.IncompleteRead http.BadStatusLine asyncio.IncompleteReadError urllib.ContentTooShortError
        httpx.NetworkError httpx.RemoteProtocolError requests.ChunkedEncodingError urllib3.ProtocolError
        aiohttp.ServerDisconnectedError aiohttp.ClientOSError aiohttp.ClientPayloadError
        botocore.ConnectionClosedError botocore.ResponseStreamingError botocore.IncompleteReadError
        langchain_core.IncompleteStreamError"""),
    Row("connection_lost", TRANSIENT, types="builtins.OSError", codes="""
        errno:ENETDOWN errno:ENETUNREACH errno:ENETRESET errno:EHOSTDOWN errno:EHOSTUNREACH"""),
)

WRAPPERS = (
    Row("timeout", TRANSIENT, vague=True, types="*.APITimeoutError"),
    Row("connection_lost", TRANSIENT, vague=True, types="""
        *.APIConnectionError builtins.ConnectionError requests.ConnectionError botocore.ConnectionError
        aiohttp.ClientConnectionError httpx.ProxyError google.TransportError"""),
    # urllib3 ran out of its own retries on a status.
    Row("server_error", TRANSIENT, types="urllib3.ResponseError", phrases=("too many 5", "too many 429")),
    # Without a response. LangGraph retries it too, and its guides raise one to simulate a failure.
    Row("server_error", TRANSIENT, vague=True, types="requests.HTTPError", statuses={None}),
    Row("client_advice", TRANSIENT, vague=True, types="anthropic.RetryableError"),
    # Last, because LangChain sets it on every 429, an exhausted quota included.
    Row("client_advice", TRANSIENT, vague=True, codes="retryable:true"),
    Row("client_advice", SYSTEMIC, vague=True, codes="retryable:false"),
)
# fmt: on

ROWS = (*MODELS, *PROVIDERS, *STATUSES, *SQL, *REDIS, *NETWORK, *WRAPPERS)


def row_for(facts: Facts) -> Row | None:
    return next((row for row in ROWS if row.matches(facts)), None)
