# It fixes two bugs. For the third it makes a plausible half fix, which the tests catch.
conversations:
  - match: median
    turns:
      - content: I will read the code first.
        shell: cat stats.py
      - reasoning: It takes the upper of the two middle values.
        calls:
          - name: str_replace_editor
            arguments:
              command: str_replace
              path: /testbed/stats.py
              old_str: return ordered[middle]
              new_str: return (ordered[middle] + ordered[~middle]) / 2
      - shell: python3 -c 'from stats import median; print(median([1, 2, 3, 4]), median([1, 2, 3]))'
      - calls: [{name: submit}]
  - match: chunks
    turns:
      - calls: [{name: str_replace_editor, arguments: {command: view, path: /testbed/chunks.py}}]
      - reasoning: The range stops before a short last chunk.
        shell: sed -i 's/len(items) - size + 1/len(items)/' chunks.py
      - shell: python3 -c 'from chunks import chunks; print(chunks("abcde", 2))'
      - calls: [{name: submit}]
  - match: is_leap
    turns:
      - shell: cat years.py
      - reasoning: Centuries are not leap years.
        shell: sed -i 's/year % 4 == 0/year % 4 == 0 and year % 100 != 0/' years.py
      - shell: python3 -c 'from years import is_leap; print(is_leap(1900))'
      - calls: [{name: submit}]
