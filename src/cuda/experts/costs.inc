/* The constants of plan_cost.c. Times are in microseconds, and rates in bytes a microsecond for one
 * multiprocessor. */

/* A warp by itself: a step, and what each of its panels adds for each 64 values of k. */
TMM_COST(step, 0.0533F)
TMM_COST(team, 0.025F)
TMM_COST(copy_of_x, 0.0392F)
TMM_COST(line, 0.048F)
TMM_COST(decoding, 0.00151F)
TMM_COST(line_for_more_tokens, 0.00497F)
TMM_COST(plain_rows, 0.119F)
/* The two ends of an item. */
TMM_COST(item, 0.541F)
TMM_COST(finish_up, 0.0322F)
TMM_COST(finish_down, 0.181F)
TMM_COST(crew, 0.00532F)
TMM_COST(slice, 0.0142F)
/* The share of those times in which a warp keeps its scheduler from others. */
TMM_COST(shared_step, 0.268F)
TMM_COST(shared_item, 0.141F)
/* How near the fullest multiprocessor is to the worst case. */
TMM_COST(uneven, 0.347F)
/* Memory. read_again is the share of an expert's later groups that miss the cache. */
TMM_COST(memory_rate, 28200.0F)
TMM_COST(cache_rate, 83000.0F)
TMM_COST(core_rate, 116000.0F)
TMM_COST(memory_latency, 0.467F)
TMM_COST(read_again, 0.271F)
/* The share of the last ringful's arithmetic that nothing hides. */
TMM_COST(tail_of_up, 0.36F)
TMM_COST(tail_of_down, 0.0123F)
TMM_COST(crowded_tail, 0.0673F)
/* Shares of the memory's time that a choice adds. */
TMM_COST(for_a_block, 0.0118F)
TMM_COST(for_slices, 0.00124F)
TMM_COST(for_two_panels, 0.0152F)
TMM_COST(for_a_team, 0.00626F)
/* The bytes that it costs that neighbouring runs end in one line of memory. */
TMM_COST(shared_line, 64.0F)
/* Launches. */
TMM_COST(block, 0.094F)
TMM_COST(two_panels, 0.0216F)
TMM_COST(combining, 1.08F)
TMM_COST(combining_rate, 23100.0F)
TMM_COST(late_block, 0.312F)
TMM_COST(late_start, 0.0523F)
