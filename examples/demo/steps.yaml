- tool: install_packages
  with: {packages: ["humanize>=4"]}
  expect: '"name": "humanize"'
- tool: run_code
  with: {code: "import humanize; print(humanize.intword(1_200_000))"}
  expect: 1.2 million
- tool: run_command
  with: {command: pip install six >&2}
  expect: No matching distribution
  needs_isolation: true
- tool: install_packages
  with: {packages: [reqeusts]}
  expect: not permitted
