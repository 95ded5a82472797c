"""The recipe for irregular time series: one class or number for each subject, from observations at any times.

Data passes through the modules in this order:

1. `table` and `parquet` load files as columns of text. `layout`, `subject_columns` and `time_columns` find their roles.
2. `reading` turns the tables into `records`, with `cells`, `times`, `units`, `variables` and `subject_fields`.
3. `cohort` gives the subjects their targets, and `partition` their splits. `identifiers` and `leaks` check the inputs.
4. `encoding` normalises the variables, `dataset` makes batches, and `network` and `objective` learn from them.

`recipe` ties these together.
"""
