- tool: write_sandbox_file
  with: {path: requirements.txt, content: "humanize>=4\npytest\n"}
  expect: written
- tool: write_sandbox_file
  with:
    path: test_sizes.py
    content: |
      import humanize

      def test_a_size():
          assert humanize.naturalsize(2048) == "2.0 KiB"
  expect: written
- tool: install_project
  with: {}
  expect: '"name": "pytest"'
- tool: run_command
  with: {command: pytest -q | tail -n 5}
  expect: '"exit_code": 1'
- tool: run_command
  with: {command: "sed -i 's/(2048)/(2048, binary=True)/' test_sizes.py && pytest -q"}
  expect: 1 passed
