#!/bin/bash
declare -A sums
count=0 total=0
while IFS=, read -r _ account cents; do
  ((count += 1, total += cents, sums[$account] += cents))
done < <(tail -n +2 ledger.csv | sort -u)
echo "$count" >count.txt
echo "$total" >total.txt
for account in "${!sums[@]}"; do echo "${sums[$account]} $account"; done | sort -n | tail -n 1 | cut -d' ' -f2 >top.txt
