#!/bin/bash
reward=1
check() {
  got=$(/app/top-words "$1" <<<"$2")
  [ "$got" = "$3" ] || { echo "top-words $1 on '$2' printed '$got'"; reward=0; }
}
check 2 'The cat saw the other CAT, and the dog.' $'the 3\ncat 2'
check 5 'pear-apple fig' $'apple 1\nfig 1\npear 1'
check 1 '12 34' ''
echo "$reward" >/logs/verifier/reward.txt
