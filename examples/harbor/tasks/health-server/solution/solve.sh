#!/bin/bash
mkdir -p site && echo ok >site/health
nohup python3 -m http.server "$HEALTH_PORT" --bind 127.0.0.1 --directory site >server.log 2>&1 &
until (: <"/dev/tcp/127.0.0.1/$HEALTH_PORT") 2>/dev/null; do
  kill -0 $! || exit
  sleep 0.1
done
