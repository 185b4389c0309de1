# ReAct on every family that is graded by its patch, so that one file may mix their rows.
- &entry
  name: swe_bench
  sandbox:
    provider: docker
  agent:
    name: react
    max_steps: 100
- {<<: *entry, name: swe_rebench}
- {<<: *entry, name: swe_bench_multilingual}
- {<<: *entry, name: swe_smith}
- {<<: *entry, name: swe_gym}
- {<<: *entry, name: r2e_gym}
- {<<: *entry, name: own_repo}
