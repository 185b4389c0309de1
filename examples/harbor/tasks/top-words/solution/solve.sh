#!/bin/bash
cat >top-words <<'SCRIPT'
#!/bin/bash
export LC_ALL=C
tr A-Z a-z | grep -o '[a-z]\+' | sort | uniq -c | sort -k1,1nr -k2,2 | head -n "$1" |
  while read -r count word; do echo "$word $count"; done
SCRIPT
chmod +x top-words
