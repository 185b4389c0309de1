"""Running rollouts: a long-lived core (`Runner`), and a batch layer on top that plans, journals and resumes."""
