"""Lets a PostgreSQL role read the views without conversation text. Owning them is all the right it takes."""

from ..topics.errors import UserError
from .database import Database
from .views import WITHOUT_TEXT

_VIEWS = ", ".join(WITHOUT_TEXT.values())
_SCHEMA = "(SELECT relnamespace FROM pg_class WHERE oid = CAST('calls_rows' AS regclass))"
# The role itself, and all that it can become.
_SELVES = "WITH selves AS (SELECT * FROM pg_roles WHERE pg_has_role(CAST(? AS name), oid, 'MEMBER'))"
# The other ways in which a role could come by the text.
_ROADS = {
    "has the powers of": """SELECT rolname AS name FROM selves
        WHERE rolsuper OR rolreplication OR rolname IN ('pg_read_server_files', 'pg_execute_server_program')
            OR (rolcreaterole AND CAST(current_setting('server_version_num') AS INTEGER) < 160000)""",
    "can read": f"""SELECT DISTINCT relname AS name FROM pg_class c, selves s
        WHERE relnamespace = {_SCHEMA} AND relkind IN ('r', 'p', 'v', 'm')
            AND relowner = (SELECT relowner FROM pg_class WHERE oid = CAST('calls_rows' AS regclass))
            AND relname <> ALL (string_to_array('{_VIEWS}', ', '))
            AND has_any_column_privilege(s.oid, c.oid, 'SELECT')""",
    "can by default read new tables of": f"""SELECT DISTINCT pg_get_userbyid(defaclrole) AS name
        FROM pg_default_acl, aclexplode(defaclacl)
        WHERE defaclobjtype = 'r' AND defaclnamespace IN (0, {_SCHEMA}) AND privilege_type = 'SELECT'
            AND defaclrole = (SELECT relowner FROM pg_class WHERE oid = CAST('calls_rows' AS regclass))
            AND (grantee = 0 OR grantee IN (SELECT oid FROM selves))""",
}


def grant(db: Database, role: str) -> None:
    quoted = _quoted(db, role)
    for road, query in _ROADS.items():
        if names := [row["name"] for row in db.rows(f"{_SELVES} {query} ORDER BY 1 LIMIT 4", [role])]:
            raise UserError(
                f"the role {role!r} would see conversation text: it {road} {', '.join(names)}."
                " Nothing was granted. Revoke that, or use a new role"
            )
    query = f"""SELECT quote_ident(nspname) AS name,
        has_schema_privilege(CAST(? AS name), oid, 'USAGE') AS open,
        has_schema_privilege(oid, 'USAGE WITH GRANT OPTION') AS ours
        FROM pg_namespace WHERE oid = {_SCHEMA}"""
    [schema] = db.rows(query, [role])
    with db.transaction():
        if not schema["open"]:
            opening = f"GRANT USAGE ON SCHEMA {schema['name']} TO {quoted}"
            if not schema["ours"]:
                raise UserError(f"first the owner of the schema must run: {opening}")
            db.rows(opening)
        db.rows(f"GRANT SELECT ON {_VIEWS} TO {quoted}")


def revoke(db: Database, role: str) -> None:
    db.rows(f"REVOKE SELECT ON {_VIEWS} FROM {_quoted(db, role)}")


def _quoted(db: Database, role: str) -> str:
    """Without the owner's rights, GRANT and REVOKE would only warn."""
    query = "SELECT pg_has_role(relowner, 'USAGE') AS owns FROM pg_class WHERE oid = CAST(? AS regclass)"
    if not db.rows(query, [WITHOUT_TEXT["calls"]])[0]["owns"]:
        raise UserError("this account does not own the views: use the workers' TURNLOG_DATABASE_URL")
    if set(role) & set("?%"):  # the driver would take them for parameters
        raise UserError("turnlog cannot use a role with ? or % in its name")
    found = db.rows("SELECT quote_ident(rolname) AS name FROM pg_roles WHERE rolname = ?", [role])
    if not found:
        raise UserError(f"PostgreSQL has no role {role!r}; an administrator makes one with CREATE ROLE")
    return found[0]["name"]
