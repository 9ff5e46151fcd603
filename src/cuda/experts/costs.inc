/* The constants of plan_cost.c. Times are in microseconds, and rates in bytes a microsecond for one
 * multiprocessor. */

/* A warp by itself: a step, and what each of its panels adds for each 64 values of k. */
TMM_COST(step, 0.155F)
TMM_COST(team, 0.0398F)
TMM_COST(copy_of_x, 0.0307F)
TMM_COST(line, 0.0119F)
TMM_COST(decoding, 0.000682F)
TMM_COST(line_for_more_tokens, 0.0294F)
TMM_COST(span, 0.000696F)
TMM_COST(line_by_wgmma, 0.0317F)
TMM_COST(span_by_wgmma, 0.00259F)
TMM_COST(plain_rows, 0.00549F)
TMM_COST(patches, 0.0326F)
/* What groups of more than 8 tokens add in the lean instance, whose loop is then longer. */
TMM_COST(wide_lean_step, 0.0136F)
TMM_COST(wide_lean_item, 0.223F)
/* Filling the rings. */
TMM_COST(fill_step, 0.00583F)
TMM_COST(fill_rate_of_up, 962000.0F)
TMM_COST(fill_rate_of_down, 67900.0F)
/* The two ends of an item. */
TMM_COST(item, 0.418F)
TMM_COST(finish_up, 0.00619F)
TMM_COST(finish_down, 0.0185F)
TMM_COST(crew, 0.131F)
TMM_COST(slice, 0.0118F)
/* The share of those times in which a warp keeps its scheduler from others. */
TMM_COST(shared_step, 0.384F)
TMM_COST(shared_item, 0.027F)
/* How near the fullest multiprocessor is to the worst case. */
TMM_COST(uneven, 0.0565F)
/* Memory. read_again is the share of an expert's later groups that miss the cache. */
TMM_COST(memory_rate, 37900.0F)
TMM_COST(cache_rate, 88600.0F)
TMM_COST(core_rate, 115000.0F)
TMM_COST(memory_latency, 0.654F)
TMM_COST(read_again, 0.289F)
/* The share of the last ringful's arithmetic that nothing hides. */
TMM_COST(tail_of_up, 0.0735F)
TMM_COST(tail_of_down, 0.00704F)
TMM_COST(crowded_tail, 0.898F)
/* Shares of the memory's time that a choice adds. */
TMM_COST(for_a_block, 0.000757F)
TMM_COST(for_slices, 0.00247F)
TMM_COST(for_two_panels, 0.0517F)
TMM_COST(for_a_team, 0.0391F)
/* The bytes that it costs that neighbouring runs end in one line of memory. */
TMM_COST(shared_line, 373.0F)
/* Launches. */
TMM_COST(block, 0.00462F)
TMM_COST(two_panels, 1.19F)
TMM_COST(combining, 1.17F)
TMM_COST(combining_rate, 16700.0F)
TMM_COST(sorting, 0.0456F)
TMM_COST(adding, 0.0136F)
/* From up to down. */
TMM_COST(early_rate, 1670000.0F)
TMM_COST(most_early_bytes, 9310.0F)
TMM_COST(crowding, 0.145F)
TMM_COST(most_crowding, 11.7F)
TMM_COST(late_block, 0.239F)
TMM_COST(late_start, 0.00361F)
