- name: median
  issue: median([1, 2, 3, 4]) gives 3. With an even number of values it should give the mean of the middle two.
  file: stats.py
  code: |
    def median(values):
        ordered = sorted(values)
        middle = len(ordered) // 2
        return ordered[middle]
  broken: "return ordered[middle]"
  fixed: "return (ordered[middle] + ordered[~middle]) / 2"
  tests: |
    import sys, unittest
    sys.path.append("/testbed")
    from stats import median

    class Median(unittest.TestCase):
        def test_even(self):
            self.assertEqual(median([4, 1, 3, 2]), 2.5)

        def test_odd(self):
            self.assertEqual(median([9, 1, 5]), 5)

    unittest.main()

- name: chunks
  issue: chunks("abcde", 2) loses the "e". The last chunk may be short, but nothing should be dropped.
  file: chunks.py
  code: |
    def chunks(items, size):
        return [items[start : start + size] for start in range(0, len(items) - size + 1, size)]
  broken: "len(items) - size + 1"
  fixed: "len(items)"
  tests: |
    import sys, unittest
    sys.path.append("/testbed")
    from chunks import chunks

    class Chunks(unittest.TestCase):
        def test_short_tail(self):
            self.assertEqual(chunks("abcde", 2), ["ab", "cd", "e"])

        def test_exact(self):
            self.assertEqual(chunks([1, 2], 2), [[1, 2]])

        def test_empty(self):
            self.assertEqual(chunks([], 3), [])

    unittest.main()

- name: leap-year
  issue: is_leap(1900) is True, but 1900 was no leap year. It should follow the Gregorian calendar.
  file: years.py
  code: |
    def is_leap(year):
        return year % 4 == 0
  broken: "year % 4 == 0"
  fixed: "year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)"
  tests: |
    import sys, unittest
    sys.path.append("/testbed")
    from years import is_leap

    class Leap(unittest.TestCase):
        def test_century(self):
            self.assertFalse(is_leap(1900))

        def test_fourth_century(self):
            self.assertTrue(is_leap(2000))

        def test_ordinary(self):
            self.assertEqual([is_leap(2023), is_leap(2024)], [False, True])

    unittest.main()
