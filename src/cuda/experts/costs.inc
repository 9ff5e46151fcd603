/* The constants of plan_cost.c. Times are in microseconds, and rates in bytes a microsecond for one
 * multiprocessor. */

/* A warp by itself: a step, and what each of its panels adds for each 64 values of k. */
TMM_COST(step, 0.13F)
TMM_COST(team, 0.0368F)
TMM_COST(copy_of_x, 0.0177F)
TMM_COST(line, 0.0479F)
TMM_COST(decoding, 0.000485F)
TMM_COST(line_for_more_tokens, 0.102F)
TMM_COST(plain_rows, 0.0182F)
/* The two ends of an item. */
TMM_COST(item, 0.203F)
TMM_COST(finish_up, 0.441F)
TMM_COST(finish_down, 0.543F)
TMM_COST(crew, 0.00999F)
TMM_COST(slice, 0.00996F)
/* The share of those times in which a warp keeps its scheduler from others. */
TMM_COST(shared_step, 0.233F)
TMM_COST(shared_item, 0.0768F)
/* How near the fullest multiprocessor is to the worst case. */
TMM_COST(uneven, 0.195F)
/* Memory. read_again is the share of an expert's later groups that miss the cache. */
TMM_COST(memory_rate, 27100.0F)
TMM_COST(cache_rate, 120000.0F)
TMM_COST(core_rate, 87000.0F)
TMM_COST(memory_latency, 0.722F)
TMM_COST(read_again, 0.531F)
/* The share of the last ringful's arithmetic that nothing hides. */
TMM_COST(tail_of_up, 1.17F)
TMM_COST(tail_of_down, 0.0239F)
TMM_COST(crowded_tail, 0.0549F)
/* Shares of the memory's time that a choice adds. */
TMM_COST(for_a_block, 0.0162F)
TMM_COST(for_slices, 0.00221F)
TMM_COST(for_two_panels, 0.0457F)
TMM_COST(for_a_team, 0.01F)
/* Launches. */
TMM_COST(block, 0.0615F)
TMM_COST(two_panels, 0.0422F)
TMM_COST(combining, 2.04F)
TMM_COST(combining_rate, 5300.0F)
TMM_COST(late_block, 0.237F)
TMM_COST(late_start, 0.765F)
