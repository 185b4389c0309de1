name: swe_bench
agent: {name: react, max_steps: 5}
