"""The recipe for irregular time series: one class or number for each subject, from observations at any times.

Data passes through the modules in this order:

1. `table` and `parquet` load files as columns of text. `loading` finds their `layout`, with `subject_columns` and
   `time_columns`. For a database's tables it uses `keys`, `joins`, `late_columns` and `item_names`.
2. `reading` turns the tables into `records`. Its `records_builder` reads variables with `variable_selection`,
   `variables` and `units`, labels and groups with `field_reader`, and times with `times` and `time_zero`.
   `parallel_series` refuses sessions that share a clock, and `joined_subjects` makes each of them a subject.
3. `cohort` gives the subjects their targets, and `partition` their splits. `identifiers` and `leaks` check the inputs.
4. `encoding` normalises the variables, `dataset` makes batches, and `network` and `objective` learn from them.

`recipe` ties these together.
"""
