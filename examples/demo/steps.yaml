- tool: run_command
  with: {command: pip install humanize}
  expect: Successfully installed humanize
  isolation: true
- tool: install_packages
  with: {packages: [humanize]}
  expect: '"name": "humanize"'
  isolation: false
- tool: run_code
  with: {code: "import humanize; print(humanize.intword(1_200_000))"}
  expect: 1.2 million
- tool: run_command
  with: {command: pip install humanize==4.9.0 >&2}
  expect: 4.9.0 hidden by package_install.deny
  isolation: true
- tool: install_packages
  with: {packages: [reqeusts]}
  expect: not permitted
- tool: run_code
  with:
    profile: crm
    code: |-
      import os, urllib.request as web
      key = {"Authorization": os.environ["CRM_KEY"]}
      print(web.urlopen(web.Request(os.environ["CRM_URL"], headers=key)).read().decode())
  expect: The key is right
  isolation: true
- tool: destroy_sandbox_session
  with: {sandbox_session_id: "default:crm"}
  expect: destroyed
  isolation: true
