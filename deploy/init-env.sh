#!/bin/sh
# Give each password that docker-compose.yml needs a random value in .env. Keeps those it finds.
set -eu
umask 077

file=${1:-$(dirname "$0")/../.env}
touch "$file"
[ -z "$(tail -c 1 "$file")" ] || echo >>"$file"
for name in API_KEY ADMIN_TOKEN WORKER_SECRET REDIS_PASSWORD GRAFANA_PASSWORD; do
    if ! grep -q "^$name=." "$file"; then
        echo "$name=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')" >>"$file"
    fi
done
echo "The passwords are in $file."
