"""The HTML report of a run or of several, the list of runs, and charts as image files. Nothing here needs torch.

`folder.py` reads a run. `run_page.py` and `compare_runs.py` turn runs into a page, which is plain data made of the
parts in `blocks.py`. `page.py` writes that into an HTML file, together with the JavaScript that draws it.
"""
