# mini-swe-agent on SWE-bench. To run on this machine instead of Modal: --set sandbox.provider=docker
# There is no prompt_template: it gets the row's prompt, and applies its own template in the sandbox.
- name: swe_bench
  sandbox:
    provider: modal
    runtime_timeout: 7200
    sandbox_kwargs:
      memory_gb: 8
  agent:
    name: mini_swe_agent
    max_steps: 100
    run_timeout: 4800
    extra_args: ["-c", "environment.timeout=180"] # seconds for one command; its own default is 30
    model:
      temperature: 0.8
      top_p: 0.9
      max_total_tokens: 65536
