from workbench.shipped import DATA

RECORDED = DATA / "programs" / "table.json"
