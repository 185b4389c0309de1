import os

# A missing image must not send the local provider to Docker Hub. Tests with a registry of their own turn pulls on.
os.environ["UNI_AGENT_PULL_POLICY"] = "never"
