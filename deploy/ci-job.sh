#!/bin/sh
# Runs an agent in a CI job, recorded. The secret TURNLOG_INVITATION holds what `turnlog invite` printed.
#
#     sh ci-job.sh claude -p "Fix the failing test"        (or: codex exec ..., run -- COMMAND...)
#
# It exits with the agent's status, or with 75 if the agent succeeded and records could not be shipped.
set -u
: "${TURNLOG_INVITATION:?is empty: give this job the secret}"

# A revoked or mistyped secret stops the job here, before anything is spent unrecorded.
turnlog join --check >&2 </dev/null || exit 75

scratch=
if [ -z "${TURNLOG_HOME:-}" ]; then
    scratch=$(mktemp -d) || exit 75
    export TURNLOG_HOME="$scratch"
fi

# In the background, so that a cancelled job can stop the agent and still ship.
exec 3<&0
turnlog "$@" <&3 3<&- &
agent=$!
trap 'kill -TERM "$agent" 2>/dev/null' INT TERM HUP
while :; do
    wait "$agent"
    status=$?
    kill -0 "$agent" 2>/dev/null || break
done
trap '' INT TERM HUP

# The spool dies with the job's machine.
if turnlog flush --timeout "${FLUSH_TIMEOUT_S:-120}" >&2; then
    [ -z "$scratch" ] || rm -rf "$scratch"
else
    echo "Keep $TURNLOG_HOME, and run 'turnlog flush' on it later, with the same secret." >&2
    [ "$status" -ne 0 ] || status=75
fi
exit "$status"
