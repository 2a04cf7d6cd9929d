#!/bin/sh
# Writes random secrets to .env beside this script, once: PostgreSQL's volume remembers its first password.
set -eu
file="$(dirname "$0")/.env"
if [ ! -e "$file" ]; then
    umask 077
    for name in POSTGRES_PASSWORD CONSOLE_TOKEN GRAFANA_PASSWORD; do
        echo "$name=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')"
    done > "$file"
fi
echo "The secrets are in $file"
