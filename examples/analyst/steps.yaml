- tool: write_sandbox_file
  with:
    path: sales.csv
    content: |
      month,region,sales
      1,north,120
      1,south,90
      2,north,150
      2,south,110
      3,north,170
      3,south,160
  expect: written
- tool: install_packages
  with: {packages: [pandas, matplotlib]}
  expect: '"name": "pandas"'
- tool: run_code
  with: {code: "import pandas as pd\nsales = pd.read_csv('sales.csv')\nsales.shape"}
  expect: (6, 3)
- tool: run_code
  with: {code: "table = sales.pivot(index='month', columns='region', values='sales')\nwhile True: pass"}
  expect: variables are kept
- tool: run_code
  with: {code: "import matplotlib.pyplot as plt\ntable.plot.bar(title='Sales by month')\nplt.show()\nint(table.north.sum())"}
  expect: figures/figure-1.png
- tool: read_sandbox_file
  with: {path: figures/figure-1.png}
  expect: image/png
