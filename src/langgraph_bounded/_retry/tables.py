"""What each error means. The first line that matches decides, so the particular stands before the general.

To teach the classifier an error, add a line here and a case to `tests/retries/corpus`.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Container
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto

from .facts import Facts

# A timeout, a conflict, a failed dependency and a client that hung up may each follow real work.
_REJECTIONS = frozenset(range(400, 500)) - {408, 409, 424, 499}
# So may any other 4xx whose code or message says that the work was begun, and then broke off or went wrong.
_CODE_OF_BEGUN_WORK = re.compile(
    "time[d_]*out|deadline|internal|partial|in_?progress|interrupt|dependen|downstream|upstream|unexpected|failure"
    "|execution_?(error|exception|failed)|unsupportedresult|response_?too_?large|invalidlambda(response|functionoutput)"
)
_TEXT_OF_BEGUN_WORK = (
    "timed out", "statement timeout", "query timeout", "execution timeout", "timeout exceeded", "deadline exceeded",
    "link failure", "partially", "response size", "response too large", "response is too large",
)  # fmt: skip


class Effect(Enum):
    """What an error proves about the effect of its request."""

    UNKNOWN = auto()
    NONE = auto()
    NONE_IF_REJECTED = auto()
    """None, if the server answered with a 4xx that turns a request away before any work."""


@dataclass(frozen=True)
class Known:
    """A kind of error that we know: its verdict, and how to recognise it.

    Every condition that is given must hold, by any one of its values.

    Attributes:
        types: Regular expressions for the whole of one of `Facts.types`, split on spaces.
        codes: The same for `Facts.codes`, in any case.
        statuses: HTTP statuses. `None` stands for an error without one.
        starts: How the message begins, in lower case.
        phrases: Parts of the message, in lower case.
        through: Functions that the traceback passes through, by how their full names begin.
        vague: The error says little by itself, so a cause that we know overrules it.
    """

    reason: str
    transient: bool
    effect: Effect = Effect.UNKNOWN
    _: KW_ONLY
    types: str = ""
    codes: str = ""
    statuses: Container[int | None] = ()
    starts: tuple[str, ...] = ()
    phrases: tuple[str, ...] = ()
    through: tuple[str, ...] = ()
    vague: bool = False

    def matches(self, facts: Facts) -> bool:
        return (
            (not self.statuses or facts.status in self.statuses)
            and (not self.types or any(map(_one_of(self.types).fullmatch, facts.types)))
            and (not self.codes or any(map(_one_of(self.codes, re.IGNORECASE).fullmatch, facts.codes)))
            and (not self.starts or facts.text.startswith(self.starts))
            and (not self.phrases or any(phrase in facts.text for phrase in self.phrases))
            and (not self.through or any(name.startswith(self.through) for name in facts.functions))
        )

    def proves_not_applied(self, facts: Facts) -> bool:
        if self.effect is Effect.NONE_IF_REJECTED:
            return (
                facts.wire_status in _REJECTIONS
                and not any(map(_CODE_OF_BEGUN_WORK.search, facts.codes))
                and not any(phrase in facts.text for phrase in _TEXT_OF_BEGUN_WORK)
            )
        return self.effect is Effect.NONE


@functools.cache
def _one_of(patterns: str, flags: int = 0) -> re.Pattern[str]:
    return re.compile("|".join(patterns.split()), flags)


TRANSIENT, SYSTEMIC = True, False
NOT_APPLIED, IF_REJECTED = Effect.NONE, Effect.NONE_IF_REJECTED

_NO_MONEY = (
    "free trial quota", "usage quota", "usage limit", "spend limit", "spending limit", "spending cap",
    "credit balance", "credits are depleted", "insufficient balance", "free-models-per-day",
    "budget has been exceeded", "exceeded budget", "exceededbudget", "crossed budget",
)  # fmt: skip
# How psycopg, and then psycopg2, begin the message of a failure to connect.
_NO_CONNECTION = (
    "connection failed", "connection is bad", "failed to resolve host",
    "connection to server at", "connection to server on", "could not connect to server",
)  # fmt: skip

# fmt: off
_KNOWN = (
    # A node that timed out, and replies that a model got wrong.
    Known("timeout", TRANSIENT, types="langgraph.NodeTimeoutError"),
    Known("bad_reply", TRANSIENT, types="""
        langchain_core.OutputParserException langchain.StructuredOutputValidationError
        langchain.MultipleStructuredOutputsError"""),
    # `with_structured_output` lets Pydantic's own error through.
    Known("bad_reply", TRANSIENT, types="pydantic_core.ValidationError",
        through=("langchain_core.output_parsers", "openai.lib._parsing", "anthropic.lib._parse")),
    # A stream that a gateway closed cleanly, but in the middle of a chunk or before the first.
    Known("bad_reply", TRANSIENT, types="json.JSONDecodeError",
        through=("openai._streaming", "anthropic._streaming", "ollama._client")),
    Known("bad_reply", TRANSIENT, types="google.UnknownApiResponseError"),
    Known("bad_reply", TRANSIENT, types="builtins.ValueError", starts=(
        "no generation chunks were returned", "no generations found in stream",
        "no data received from ollama stream")),
    Known("too_large", SYSTEMIC, IF_REJECTED, types="langchain_core.ContextOverflowError"),
    Known("too_large", SYSTEMIC, types="openai.LengthFinishReasonError"),
    Known("declined", SYSTEMIC, types="langchain_core.ModelRefusalError openai.ContentFilterFinishReasonError"),

    # DashScope words its per-minute limit as OpenAI does a spent account. Only the link in the message differs.
    Known("quota", SYSTEMIC, IF_REJECTED, codes="insufficient_quota throttling.*", phrases=(
        "free allocated quota", "hour allocated quota", "week allocated quota", "month allocated quota")),
    Known("rate_limit", TRANSIENT, IF_REJECTED, codes="insufficient_quota", phrases=("#token-limit",)),

    # Money and size, which often arrive as a 429.
    Known("quota", SYSTEMIC, IF_REJECTED, codes=r"""
        \w*(spend|usage)_limit_(exceeded|reached) \w*budget_exceeded insufficient_quota credit_balance_exhausted
        billing_not_active billing_hard_limit_reached billing_error linked_billing_required
        ServiceQuotaExceededException quota:per-day exceeded_current_quota_error
        SetLimitExceeded AccountOverdueError AccountQuotaExceeded ModelAccountTpdRateLimitExceeded
        OperationDenied.ServiceOverdue QuotaExceeded.AgentPlanQuotaExceeded
        Arrearage PrepaidBillOverdue PostpaidBillOverdue CommodityNotPurchased BudgetLimitExceeded"""),
    # Zhipu numbers its errors: a balance, a day's calls or a plan that is used up, and an account that is locked.
    Known("quota", SYSTEMIC, IF_REJECTED, statuses={429, None}, codes="""
        1113 1304 1308 1309 1310 1314 1316 1317 1318 1319 1320 1321"""),
    Known("auth", SYSTEMIC, IF_REJECTED, statuses={429, None}, codes="1110 1112 1121 1311 1315"),
    Known("quota", SYSTEMIC, IF_REJECTED, codes="rate_limit_reached_error", phrases=("tpd rate limit",)),
    Known("quota", SYSTEMIC, IF_REJECTED, statuses={402}),
    Known("quota", SYSTEMIC, IF_REJECTED, statuses={400, 429}, phrases=_NO_MONEY),
    Known("quota", SYSTEMIC, IF_REJECTED, codes="QuotaExceeded rate_limit_error", phrases=_NO_MONEY),
    Known("quota", SYSTEMIC, IF_REJECTED, codes="ThrottlingException", phrases=("tokens per day",)),
    Known("too_large", SYSTEMIC, IF_REJECTED, codes="context_length_exceeded request_too_large"),
    Known("too_large", SYSTEMIC, IF_REJECTED, statuses={429}, phrases=("request too large", "larger than max")),
    Known("too_large", SYSTEMIC, IF_REJECTED, codes="rate_limit_exceeded", phrases=("request too large",)),
    Known("too_large", SYSTEMIC, types="ollama.ResponseError", phrases=("requires more system memory",)),

    Known("server_advice", SYSTEMIC, IF_REJECTED, codes="x-should-retry:false"),
    Known("server_advice", TRANSIENT, codes="(x|stripe)-should-retry:true", statuses={501}),
    Known("unsupported", SYSTEMIC, statuses={501}),

    # Codes that mean the same at any status: AWS throttles on 400, and a stream fails on 200.
    Known("rate_limit", TRANSIENT, IF_REJECTED, codes=r"""
        \w*Throttl(ing|ed)(Exception)? TooManyRequestsException ProvisionedThroughputExceededException
        RequestLimitExceeded BandwidthLimitExceeded LimitExceededException SlowDown
        rate_limit_exceeded rate_limit_error rateLimitExceeded userRateLimitExceeded too_many_requests
        TooManyRequests rate_limit rate_limited ratelimited rate_limit_reached_error
        limit_requests limit_burst_rate"""),
    Known("rate_limit", TRANSIENT, statuses={None}, types="openai.APIError anthropic.APIError",
        codes="1302 1303 1305"),
    Known("overloaded", TRANSIENT, IF_REJECTED, codes="""
        overloaded_error server_overloaded server_is_overloaded flex_unavailable ServerOverloaded
        ModelNotReadyException ServiceUnavailableException service_unavailable_error service_unavailable
        capacity_exceeded engine_overloaded_error"""),
    Known("busy", TRANSIENT, codes="PriorRequestNotComplete TransactionInProgressException idempotency_key_in_use"),
    Known("busy", TRANSIENT, IF_REJECTED, codes="conversation_locked DatabaseResumingException"),
    # Google's two kinds of 409: "aborted" lost a race, and "already exists" will stay so.
    Known("busy", TRANSIENT, types="google.Aborted"),
    Known("busy", TRANSIENT, statuses={409}, codes="ABORTED"),
    Known("timeout", TRANSIENT, codes=r"(?!invalid)\w*time[d_]*out(_?error|exception)?"),
    Known("server_error", TRANSIENT, codes="""
        server_error internal_server_error InternalServerException InternalServiceError
        ModelStreamErrorException"""),
    # On Bedrock, a 424 means that the model or another service behind it failed.
    Known("server_error", TRANSIENT, statuses={424}, types="botocore.ClientError"),
    # Errors in mid-stream that say no more than "the server failed".
    Known("server_error", TRANSIENT, statuses={None}, codes="api_error internal_error"),
    Known("server_error", TRANSIENT, statuses={None}, types="ollama.ResponseError"),
    Known("bad_request", SYSTEMIC, statuses={None}, codes="""
        invalid_request_error invalid_prompt ValidationException"""),

    # aiohttp reports a reply that it cannot parse as status 400, which no server sent.
    Known("connection_lost", TRANSIENT, types="aiohttp.ClientResponseError",
        through=("aiohttp.client_reqrep.ClientResponse.start",)),
    Known("timeout", TRANSIENT, statuses={408, 504}),
    Known("rate_limit", TRANSIENT, IF_REJECTED, statuses={429}),
    Known("overloaded", TRANSIENT, statuses={503, 529}),
    Known("overloaded", TRANSIENT, IF_REJECTED, statuses={498}),  # Groq's flex tier is full.
    Known("server_error", TRANSIENT, statuses=range(500, 600)),
    Known("server_advice", TRANSIENT, IF_REJECTED, codes="(x|stripe)-should-retry:true", statuses=range(300, 500)),
    # Some servers, such as GitHub's, send a rate limit as a 403. Other errors may just carry the same headers.
    Known("rate_limit", TRANSIENT, IF_REJECTED, codes="x-ratelimit-remaining:0", statuses={403}),
    Known("rate_limit", TRANSIENT, IF_REJECTED, codes="retry-after:given", statuses=range(400, 500)),
    Known("busy", TRANSIENT, IF_REJECTED, statuses={425}),
    Known("auth", SYSTEMIC, IF_REJECTED, statuses={401, 403, 407}),
    Known("too_large", SYSTEMIC, IF_REJECTED, statuses={413}),
    Known("bad_request", SYSTEMIC, IF_REJECTED, statuses=range(300, 500)),

    # MySQL's own numbers say more than its SQLSTATE.
    Known("connect_failed", TRANSIENT, NOT_APPLIED, codes="mysql:2002 mysql:2003", vague=True),
    Known("connection_lost", TRANSIENT, codes="mysql:2006 mysql:2013"),
    Known("busy", TRANSIENT, NOT_APPLIED, codes="mysql:1040 mysql:1205 mysql:1213"),

    # 40003 is "statement completion unknown".
    Known("connection_lost", TRANSIENT, codes="sqlstate:40003"),
    Known("connect_failed", TRANSIENT, NOT_APPLIED, codes="sqlstate:57P03"),
    # Class 08 comes with a SQLSTATE only over a connection that was open, so it proves nothing.
    Known("connection_lost", TRANSIENT, codes="sqlstate:(08.*|57P01|57P02|57P05|25P03|25P04)"),
    Known("busy", TRANSIENT, NOT_APPLIED, codes="sqlstate:(40.*|53300|55P03)"),
    Known("busy", TRANSIENT, NOT_APPLIED, codes="sqlite_errorname:SQLITE_(BUSY|LOCKED).*"),
    Known("busy", TRANSIENT, NOT_APPLIED, types="sqlite3.OperationalError",
        starts=("database is locked", "database table is locked")),
    Known("cancelled", SYSTEMIC, NOT_APPLIED, codes="sqlstate:57014", phrases=("due to user request",)),
    Known("timeout", TRANSIENT, NOT_APPLIED, codes="sqlstate:57014"),
    Known("auth", SYSTEMIC, NOT_APPLIED, codes="sqlstate:(28.*|42501)"),
    Known("bad_request", SYSTEMIC, NOT_APPLIED, codes="""
        sqlstate:(0A|21|22|23|25|2B|3D|3F|42|44|54|55|P0).*
        sqlite_errorname:SQLITE_(CONSTRAINT|ERROR|MISMATCH|READONLY|CANTOPEN|TOOBIG).*"""),
    Known("database_fault", SYSTEMIC, codes="""
        sqlstate:(53|57|58|F0|XX).* sqlite_errorname:SQLITE_(FULL|IOERR|CORRUPT|NOTADB).*"""),
    Known("busy", TRANSIENT, NOT_APPLIED, types="""
        psycopg_pool.PoolTimeout psycopg_pool.TooManyRequests sqlalchemy.TimeoutError"""),
    Known("bad_request", SYSTEMIC, NOT_APPLIED, types="psycopg_pool.PoolClosed"),

    # libpq gives no SQLSTATE for a failure to connect, nor for a connection that breaks.
    Known("connect_failed", TRANSIENT, NOT_APPLIED, types="psycopg.ConnectionTimeout"),
    Known("auth", SYSTEMIC, NOT_APPLIED, types="psycopg.OperationalError", starts=_NO_CONNECTION, phrases=(
        "authentication failed", "no password supplied", "pg_hba.conf", "not permitted to log in",
        "permission denied for database")),
    Known("tls", SYSTEMIC, NOT_APPLIED, types="psycopg.OperationalError", starts=_NO_CONNECTION, phrases=(
        "certificate", "server does not support ssl")),
    Known("bad_address", SYSTEMIC, NOT_APPLIED, types="psycopg.OperationalError", starts=_NO_CONNECTION,
        phrases=('" does not exist', "name or service not known", "nodename nor servname", "bad: invalid ")),
    Known("connect_failed", TRANSIENT, NOT_APPLIED, types="psycopg.OperationalError", starts=_NO_CONNECTION),
    Known("connection_lost", TRANSIENT, types="psycopg.OperationalError", codes="sqlstate:none",
        phrases=("connection", "consuming input failed", "ssl syscall")),
    Known("connection_lost", TRANSIENT, types="sqlalchemy.DisconnectionError"),

    # Several of these subclass redis's ConnectionError, so they stand before it.
    Known("auth", SYSTEMIC, NOT_APPLIED, types="""
        redis.AuthenticationError redis.AuthorizationError redis.NoPermissionError"""),
    Known("busy", TRANSIENT, NOT_APPLIED, types="""
        redis.BusyLoadingError redis.MaxConnectionsError redis.MaxClientsReachedError redis.TryAgainError
        redis.ClusterDownError redis.ReadOnlyError"""),
    Known("busy", TRANSIENT, NOT_APPLIED, types="redis.ResponseError", starts=("busy redis is busy",)),
    Known("busy", TRANSIENT, NOT_APPLIED, types="redis.WatchError", starts=("watched variable changed",)),
    Known("bad_request", SYSTEMIC, NOT_APPLIED, types="redis.ResponseError"),
    Known("connect_failed", TRANSIENT, NOT_APPLIED, types="redis.ConnectionError redis.TimeoutError",
        phrases=(" connecting to ",), vague=True),
    Known("timeout", TRANSIENT, types="redis.TimeoutError"),
    Known("connection_lost", TRANSIENT, types="redis.ConnectionError redis.WatchError"),

    # pymongo reports every failure to reach a server as this timeout, and keeps only the text of the cause.
    Known("tls", SYSTEMIC, NOT_APPLIED, types="pymongo.ServerSelectionTimeoutError",
        phrases=("certificate_verify_failed",)),
    Known("connect_failed", TRANSIENT, NOT_APPLIED, types="pymongo.ServerSelectionTimeoutError"),
    Known("connection_lost", TRANSIENT, types="pymongo.ConnectionFailure smtplib.SMTPServerDisconnected"),
    Known("busy", TRANSIENT, codes="smtp_code:4.."),
    # The MCP client gives its timeout the code 408 in version 1, and -32001 in version 2.
    Known("timeout", TRANSIENT, codes="mcp:408 mcp:-32001"),
    Known("connection_lost", TRANSIENT, codes="mcp:-32000", starts=("connection closed", "sse stream ended")),
    Known("connection_lost", TRANSIENT, codes="mcp:-32700", starts=("failed to parse",)),  # A reply that was cut short.
    Known("connection_lost", TRANSIENT, types="mcp.ConnectionClosedError websockets.ConnectionClosedError"),
    Known("connection_lost", TRANSIENT, types="anyio.ClosedResourceError anyio.BrokenResourceError anyio.EndOfStream"),
    # Tavily raises this for a 429. A plan that is used up is a 432, and another class.
    Known("rate_limit", TRANSIENT, types="tavily.UsageLimitExceededError"),

    Known("tls", SYSTEMIC, NOT_APPLIED, types="""
        ssl.SSLCertVerificationError aiohttp.ClientConnectorCertificateError
        aiohttp.ServerFingerprintMismatch"""),
    Known("connection_lost", TRANSIENT, types="ssl.SSLEOFError ssl.SSLZeroReturnError ssl.SSLSyscallError"),
    Known("connection_lost", TRANSIENT, types="ssl.SSLError", codes="""
        UNEXPECTED_EOF_WHILE_READING DECRYPTION_FAILED_OR_BAD_RECORD_MAC SSLV3_ALERT_BAD_RECORD_MAC"""),
    Known("tls", SYSTEMIC, NOT_APPLIED, types="aiohttp.ClientSSLError", vague=True),
    Known("tls", SYSTEMIC, types="ssl.SSLError"),
    Known("tls", SYSTEMIC, types="requests.SSLError urllib3.SSLError botocore.SSLError", vague=True),

    Known("bad_address", SYSTEMIC, NOT_APPLIED, types="""
        httpx.InvalidURL httpx.UnsupportedProtocol requests.InvalidURL requests.MissingSchema
        requests.InvalidSchema urllib3.LocationValueError aiohttp.InvalidURL aiohttp.NonHttpUrlClientError
        http.InvalidURL"""),
    Known("connect_failed", TRANSIENT, NOT_APPLIED, types="socket.gaierror", codes="errno:EAI_AGAIN"),
    Known("bad_address", SYSTEMIC, NOT_APPLIED, types="socket.gaierror"),
    # These types are also raised after sending; only a bad header is sure to come before.
    Known("bad_request", SYSTEMIC, NOT_APPLIED, types="httpx.LocalProtocolError requests.InvalidHeader",
        phrases=("illegal header", "in header")),
    Known("bad_request", SYSTEMIC, types="httpx.LocalProtocolError"),
    Known("bad_request", SYSTEMIC, NOT_APPLIED, types="botocore.ParamValidationError"),
    Known("auth", SYSTEMIC, NOT_APPLIED, types="botocore.NoCredentialsError"),
    Known("auth", SYSTEMIC, NOT_APPLIED, types="httpx.ProxyError builtins.OSError",
        starts=("403 ", "407 ", "tunnel connection failed: 403", "tunnel connection failed: 407"),
        through=("httpx", "http.client", "urllib3")),

    # urllib3's NewConnectionError subclasses its ConnectTimeoutError.
    Known("connect_failed", TRANSIENT, NOT_APPLIED, vague=True, types="""
        httpx.ConnectError urllib3.NewConnectionError aiohttp.ClientConnectorError
        botocore.EndpointConnectionError"""),
    Known("connect_failed", TRANSIENT, NOT_APPLIED, types="""
        builtins.ConnectionRefusedError httpx.ConnectTimeout requests.ConnectTimeout
        urllib3.ConnectTimeoutError aiohttp.ConnectionTimeoutError botocore.ConnectTimeoutError"""),
    # asyncio tried each address of the host.
    Known("connect_failed", TRANSIENT, NOT_APPLIED, types="builtins.OSError", starts=("multiple exceptions: ",),
        through=("asyncio.base_events",)),
    Known("busy", TRANSIENT, NOT_APPLIED, types="httpx.PoolTimeout urllib3.EmptyPoolError"),
    Known("timeout", TRANSIENT, types="""
        builtins.TimeoutError httpx.TimeoutException requests.Timeout urllib3.TimeoutError
        botocore.ReadTimeoutError subprocess.TimeoutExpired"""),
    Known("connection_lost", TRANSIENT, types="""
        builtins.ConnectionResetError builtins.ConnectionAbortedError builtins.BrokenPipeError
        http.IncompleteRead http.BadStatusLine asyncio.IncompleteReadError urllib.ContentTooShortError
        httpx.NetworkError httpx.RemoteProtocolError requests.ChunkedEncodingError urllib3.ProtocolError
        aiohttp.ServerDisconnectedError aiohttp.ClientOSError aiohttp.ClientPayloadError
        botocore.ConnectionClosedError botocore.ResponseStreamingError botocore.IncompleteReadError
        langchain_core.IncompleteStreamError"""),
    Known("connection_lost", TRANSIENT, types="builtins.OSError", codes="""
        errno:ENETDOWN errno:ENETUNREACH errno:ENETRESET errno:EHOSTDOWN errno:EHOSTUNREACH errno:ENOTCONN"""),

    # Most SDKs name these errors alike.
    Known("timeout", TRANSIENT, vague=True, types=r"(?!Invalid)\w*Timeout(Error|Exception)?"),
    Known("rate_limit", TRANSIENT, vague=True, types=r"\w*(RateLimit(ed|Exceeded)?|TooManyRequests)(Error|Exception)?"),
    Known("overloaded", TRANSIENT, vague=True, types=r"\w*ServiceUnavailable(Error|Exception)?"),
    Known("connection_lost", TRANSIENT, vague=True, types="""
        APIConnectionError ConnectionError aiohttp.ClientConnectionError httpx.ProxyError google.TransportError
        azure.ServiceRequestError azure.ServiceResponseError azure.IncompleteReadError"""),
    # urllib3 ran out of its own retries on a status.
    Known("server_error", TRANSIENT, types="urllib3.ResponseError", phrases=("too many 5", "too many 429")),
    # This one has no response. LangGraph retries it too, and its guides raise one to simulate a failure.
    Known("server_error", TRANSIENT, vague=True, types="requests.HTTPError", statuses={None}),
    Known("client_advice", TRANSIENT, vague=True, types="anthropic.RetryableError"),
    # LangChain's flag and google-auth's come last, because LangChain sets its own on every 429, a spent quota included.
    Known("client_advice", TRANSIENT, vague=True, codes="(is_)?retryable:true"),
    Known("client_advice", SYSTEMIC, vague=True, codes="(is_)?retryable:false"),
)

# These are no verdicts of `classify`. Each can be all that is left to see of a timeout or a broken connection.
_HIDDEN_LOSSES = (
    Known("gateway", TRANSIENT, statuses={502, 520, 524}),
    # The MCP client puts this in place of any HTTP status, a 504 included.
    Known("gateway", SYSTEMIC, codes="mcp:-32603", starts=("server returned an error response",)),
    Known("cut_off", SYSTEMIC, types="builtins.EOFError CancelledError websockets.ConnectionClosed"),
)
# fmt: on


def recognise(facts: Facts) -> Known | None:
    return next((known for known in _KNOWN if known.matches(facts)), None)


def may_hide_a_loss(facts: Facts) -> bool:
    return any(known.matches(facts) for known in _HIDDEN_LOSSES)
