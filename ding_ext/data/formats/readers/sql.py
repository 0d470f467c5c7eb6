"""A table or a query, in an SQLite file or at an SQLAlchemy address. Nothing is ever committed."""

import re
import sqlite3
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from decimal import Decimal
from multiprocessing.pool import ThreadPool
from threading import Event
from typing import Any
from uuid import UUID

from ding_ext import limits
from ding_ext.cells.arrays import array_of
from ding_ext.data.episodes.pieces import Piece
from ding_ext.data.formats.addresses import MASK, STORES, VARIABLE, Address
from ding_ext.data.formats.readers import arrow
from ding_ext.data.formats.readers.base import LogFile, Options, Reader
from ding_ext.data.formats.sniff import SQLITE
from ding_ext.deadline import slices
from ding_ext.errors import DataError, OfflineError, SettingError, StorageError

Blocks = Iterator[dict[str, Any]]
_CELLS_A_BLOCK = 1 << 18
_SELECT = re.compile(r"(\s|\(|--.*\n|/\*(?:(?!\*/)[\s\S])*\*/)*(select|with)\b", re.IGNORECASE)
_TABLES = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*' ORDER BY name"
_READ_ONLY = "SET TRANSACTION READ ONLY"
#: What each kind of server is told first. PostgreSQL might otherwise begin a scan where another reader's has got to.
_FIRST = {
    "postgresql": [_READ_ONLY, "SET LOCAL synchronize_seqscans = off", "SET LOCAL statement_timeout = '{}s'"],
    **{name: [_READ_ONLY] for name in ("mysql", "mariadb", "oracle")},
}
#: Arrow would give types that no other table has.
_PLAIN: dict[type, Callable[[Any], Any]] = {Decimal: float, UUID: str}


def read(source: LogFile, options: Options) -> Iterator[Piece]:
    with closing(blocks(source, options.query)) as found:
        yield from arrow.pieces(found, options, untyped=True)


def blocks(source: LogFile, query: str | None) -> Generator[dict[str, Any], None, None]:
    given_up = Event()
    found = _from_server(source.database, query) if source.database else _from_file(source, query, given_up)
    try:
        yield from _in_time(found)
    finally:
        given_up.set()


def _from_file(source: LogFile, query: str | None, given_up: Event) -> Blocks:
    page_size = int.from_bytes(source.head[16:18], "big")
    if source.path.stat().st_size % page_size:  # SQLite would fill the last page with zeros
        raise EOFError("it ends inside a page")
    uri = f"{source.path.absolute().as_uri()}?mode=ro"
    try:
        with closing(sqlite3.connect(uri, uri=True, check_same_thread=False)) as connection:
            connection.set_progress_handler(given_up.is_set, 1_000_000)
            tables = [name for (name,) in connection.execute(_TABLES)]
            cursor = connection.execute(_statement(query, tables, lambda name: '"' + name.replace('"', '""') + '"'))
            size = 0
            for block in _blocks([each[0] for each in cursor.description], cursor.fetchmany):
                size += sum(array.nbytes for array in block.values())
                limits.check_declared(size, source.stored_size)  # a view may have no end
                yield block
    except (sqlite3.OperationalError, sqlite3.ProgrammingError, sqlite3.Warning) as error:
        raise DataError(f"The query failed ({error}).") from None


def _from_server(address: Address, query: str | None) -> Blocks:
    try:
        engine = _engine(address)
        # psycopg's cursor refuses a second statement itself. Other drivers would run it.
        if engine.driver != "psycopg" and ";" in (query or "").rstrip("; \t\r\n"):
            raise SettingError("A query is one statement, with no semicolon inside it.")
        import sqlalchemy

        with engine.connect() as connection:
            for statement in _FIRST.get(engine.name, []):
                connection.exec_driver_sql(statement.format(limits.WAIT.value + 1))
            inspector = sqlalchemy.inspect(connection)
            tables = sorted([*inspector.get_table_names(), *inspector.get_view_names()])
            statement = _statement(query, tables, engine.dialect.identifier_preparer.quote)
            as_typed = {"stream_results": True, "no_parameters": True}
            with connection.exec_driver_sql(statement, execution_options=as_typed) as result:
                yield from _blocks(list(result.keys()), result.fetchmany)
    except OfflineError:
        raise
    except Exception as error:
        cause = address.cause(getattr(error, "orig", None) or error)
        advice = f" Its password is not stored. Set {VARIABLE} to the full address." if MASK in address.url else ""
        raise StorageError(f"The database cannot be read ({cause}).{advice}") from None


def _engine(address: Address) -> Any:
    is_postgres = address.scheme in ("postgres", "postgresql", "postgresql+psycopg")
    try:
        import sqlalchemy

        url = sqlalchemy.make_url(address.url)
        url = url.set(drivername="postgresql+psycopg" if is_postgres else address.scheme)
        url = url.difference_update_query([name for name, value in url.query.items() if value == MASK])
        if url.password == MASK:
            url = sqlalchemy.URL.create(url.drivername, url.username, None, url.host, url.port, url.database, url.query)
        return sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    except ImportError as error:
        packages = "'ding-ext[postgres]'" if is_postgres else "'ding-ext[sql]', and the database's driver"
        raise SettingError(f"Reading it needs more packages ({error}): pip install {packages}") from None
    except sqlalchemy.exc.NoSuchModuleError:
        raise SettingError(
            f"It is none of {', '.join(STORES)}, and SQLAlchemy has no such dialect installed."
        ) from None


def _statement(query: str | None, tables: Sequence[str], quoted: Callable[[str], str]) -> str:
    query = tables[0] if query is None and len(tables) == 1 else (query or "").strip()
    for spelling in (str, str.lower):
        if named := [name for name in tables if spelling(name) == spelling(query)]:
            return f"SELECT * FROM {quoted(named[0])}"
    if _SELECT.match(query):
        return query
    if re.fullmatch(r"\w+\.\w+", query):  # a table in another schema
        return f"SELECT * FROM {query}"
    fault = f"{query[:60]!r} is no table, and no SELECT statement." if query else "Say what to read: query= (--query)."
    raise DataError(f"{fault} Its tables are: {', '.join(tables) or 'none'}.")


def _blocks(names: list[str], fetch: Callable[[int], Sequence[Any]]) -> Blocks:
    if twice := [name for name in names if names.count(name) > 1]:
        raise DataError(f"The query gives two columns named {twice[0]}. Leave one out, or rename it with AS.")
    while rows := fetch(max(_CELLS_A_BLOCK // len(names), 1)):
        yield {name: array_of(_plain(cells)) for name, cells in zip(names, zip(*rows, strict=True), strict=True)}


def _plain(cells: Sequence[Any]) -> Sequence[Any]:
    if _PLAIN.keys().isdisjoint(map(type, cells)):
        return cells
    return [_PLAIN[type(cell)](cell) if type(cell) in _PLAIN else cell for cell in cells]


def _in_time(blocks: Blocks) -> Blocks:
    """Drivers share no setting for a deadline, so the database is asked from a thread that can be left behind."""
    seconds = limits.WAIT.value
    with ThreadPool(1) as thread:
        while True:
            answer = thread.apply_async(lambda: next(blocks, None))
            for wait in slices(seconds):
                answer.wait(wait)
            if not answer.ready():
                raise StorageError(f"No rows came for {seconds} s. If it is that slow, raise {limits.WAIT.variable}.")
            if (block := answer.get()) is None:
                return
            yield block


SERVER = Reader("database", lambda source: source.database is not None, read, has_queries=True, untyped=True)
FILE = Reader("SQLite database", lambda source: source.head.startswith(SQLITE), read, has_queries=True, untyped=True)
