# For `ray job submit --runtime-env`. docs/ray.md has the whole command.

excludes: ["/.git/", "/.venv*/", "/tests/", "/benchmarks/", "/docs/"]

# If the nodes lack the package or its dependencies, have Ray install them from the repository's URL:
# pip: ["uni-agent[modal] @ git+https://<host>/<owner>/uni-agent.git"]

env_vars:
  # How long `ray job stop` gives the run to stop its sandboxes and write its result. Ray's default is 3 s.
  RAY_JOB_STOP_WAIT_TIME_S: "120"

  # Fill in those of your sandbox provider. The others may stay as they are.
  # Ray shows these values to whoever can see the cluster's jobs or processes. To avoid that, delete the lines and
  # export the variables on the head node before `ray start`: the run hands them to its workers.
  MODAL_TOKEN_ID: "<your Modal token id>"
  MODAL_TOKEN_SECRET: "<your Modal token secret>"
  VEFAAS_FUNCTION_ID: "<your veFaaS function id>"
  VEFAAS_FUNCTION_ROUTE: "<your veFaaS function route>"
  VOLCE_ACCESS_KEY: "<your Volcengine access key>"
  VOLCE_SECRET_KEY: "<your Volcengine secret key>"
