#!/bin/bash
# Partial credit: a quarter for the count, a quarter for the total, and a half for the top account.
right() { if [ "$(cat "/app/$1.txt")" = "$2" ]; then echo 1; else echo 0; fi; }
count=$(right count 6) total=$(right total 148225) top=$(right top rent)
quarters=(0 0.25 0.5 0.75 1)
printf '{"reward": %s, "count": %s, "total": %s, "top": %s}\n' \
  "${quarters[count + total + 2 * top]}" "$count" "$total" "$top" >/logs/verifier/reward.json
