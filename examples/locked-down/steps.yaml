- tool: install_packages
  with: {packages: [humanize]}
  expect: '"name": "humanize"'
- tool: install_packages
  with: {packages: [requests]}
  expect: not permitted by package_install.allow
- tool: run_code
  with: {code: "console.log(1)", language: node}
  expect: not permitted
- tool: run_code
  with: {code: "import urllib.request; urllib.request.urlopen('https://other.example.org')"}
  expect: not in the profile's network_allow
