"""Days in a time zone, as SQL. Every zone is a whole number of quarters of an hour from UTC."""

import time
from bisect import bisect_left
from datetime import date, datetime, timedelta, tzinfo

QUARTER_S = 900
DAY = 96  # quarters
FIRST = 1_577_836_800 // QUARTER_S  # 2020. Anything earlier gets the offset of that day
EPOCH = date(1970, 1, 1)


def day_sql(zone: tzinfo) -> str:
    """The number of the local day that holds `quarter`, which counts from 1970 in UTC."""

    def offset(quarter: int) -> int:
        local = datetime.fromtimestamp(quarter * QUARTER_S, zone)
        return (local.utcoffset() or timedelta()) // timedelta(seconds=QUARTER_S)

    cases = ""
    for start in range(FIRST, int(time.time()) // QUARTER_S + 800 * DAY, 7 * DAY):
        before, week = offset(start), range(start, start + 7 * DAY + 1)
        if offset(week[-1]) != before:
            change = week[bisect_left(week, True, key=lambda at, before=before: offset(at) != before)]
            cases = f"WHEN quarter >= {change} THEN {offset(change)} {cases}"
    shift = f"CASE {cases} ELSE {offset(FIRST)} END" if cases else offset(FIRST)
    return f"(quarter + {shift}) / {DAY}"


def day_name(number: int) -> str:
    return (EPOCH + timedelta(days=number)).isoformat()
