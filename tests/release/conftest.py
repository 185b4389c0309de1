collect_ignore = ["68cf35f"]  # pytest would take each test_output.txt for a doctest
