/* The constants of plan_cost.c. Times are in microseconds, and rates in bytes a microsecond for one
 * multiprocessor. */

/* A warp by itself: a step, and what each of its panels adds for each 64 values of k. */
TMM_COST(step, 0.0038F)
TMM_COST(team, 0.0192F)
TMM_COST(copy_of_x, 0.0137F)
TMM_COST(line, 0.0674F)
TMM_COST(decoding, 0.00099F)
TMM_COST(line_for_more_tokens, 0.0333F)
TMM_COST(plain_rows, 0.11F)
/* The two ends of an item. */
TMM_COST(item, 0.728F)
TMM_COST(finish_up, 0.0916F)
TMM_COST(finish_down, 0.0172F)
TMM_COST(crew, 0.00475F)
TMM_COST(slice, 0.00705F)
/* The share of those times in which a warp keeps its scheduler from others. */
TMM_COST(shared_step, 0.367F)
TMM_COST(shared_item, 0.0102F)
/* How near the fullest multiprocessor is to the worst case. */
TMM_COST(uneven, 0.425F)
/* Memory. read_again is the share of an expert's later groups that miss the cache. */
TMM_COST(memory_rate, 39000.0F)
TMM_COST(cache_rate, 89500.0F)
TMM_COST(core_rate, 218000.0F)
TMM_COST(memory_latency, 0.472F)
TMM_COST(read_again, 0.337F)
/* The share of the last ringful's arithmetic that nothing hides. */
TMM_COST(tail_of_up, 0.0843F)
TMM_COST(tail_of_down, 0.0484F)
TMM_COST(crowded_tail, 0.327F)
/* Shares of the memory's time that a choice adds. */
TMM_COST(for_a_block, 0.00999F)
TMM_COST(for_slices, 0.00108F)
TMM_COST(for_two_panels, 0.0687F)
TMM_COST(for_a_team, 0.0287F)
/* The bytes that it costs that neighbouring runs end in one line of memory. */
TMM_COST(shared_line, 195.0F)
/* Launches. */
TMM_COST(block, 0.0735F)
TMM_COST(two_panels, 0.141F)
TMM_COST(combining, 1.11F)
TMM_COST(combining_rate, 18700.0F)
TMM_COST(late_block, 0.309F)
TMM_COST(late_start, 0.0199F)
