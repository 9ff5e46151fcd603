/* The constants of plan_cost.c. Times are in microseconds, and rates in bytes a microsecond for one
 * multiprocessor. */

/* A warp by itself: a step, and what each of its panels adds for each 64 values of k. */
TMM_COST(step, 0.144F)
TMM_COST(team, 0.0289F)
TMM_COST(copy_of_x, 0.047F)
TMM_COST(line, 0.0264F)
TMM_COST(decoding, 0.00129F)
TMM_COST(line_for_more_tokens, 0.0166F)
TMM_COST(span, 0.00172F)
TMM_COST(line_by_wgmma, 0.00968F)
TMM_COST(span_by_wgmma, 0.00886F)
TMM_COST(plain_rows, 0.011F)
TMM_COST(patches, 0.0276F)
/* What groups of more than 8 tokens add in the lean instance, whose loop is then longer. */
TMM_COST(wide_lean_step, 0.0993F)
TMM_COST(wide_lean_item, 1.31F)
/* Filling the rings. */
TMM_COST(fill_step, 0.00597F)
TMM_COST(fill_rate_of_up, 163000.0F)
TMM_COST(fill_rate_of_down, 90200.0F)
/* The two ends of an item. */
TMM_COST(item, 0.537F)
TMM_COST(finish_up, 0.0139F)
TMM_COST(finish_down, 0.0155F)
TMM_COST(crew, 0.199F)
TMM_COST(slice, 0.0339F)
/* The share of those times in which a warp keeps its scheduler from others. */
TMM_COST(shared_step, 0.345F)
TMM_COST(shared_item, 0.0555F)
/* How near the fullest multiprocessor is to the worst case. */
TMM_COST(uneven, 0.12F)
/* Memory. read_again is the share of an expert's later groups that miss the cache. */
TMM_COST(memory_rate, 30200.0F)
TMM_COST(cache_rate, 65700.0F)
TMM_COST(core_rate, 79700.0F)
TMM_COST(memory_latency, 0.675F)
TMM_COST(read_again, 0.47F)
/* The share of the last ringful's arithmetic that nothing hides. */
TMM_COST(tail_of_up, 0.0606F)
TMM_COST(tail_of_down, 0.0623F)
TMM_COST(crowded_tail, 0.629F)
/* Shares of the memory's time that a choice adds. */
TMM_COST(for_a_block, 0.0025F)
TMM_COST(for_slices, 0.00946F)
TMM_COST(for_two_panels, 0.00346F)
TMM_COST(for_a_team, 0.0341F)
/* The bytes that it costs that neighbouring runs end in one line of memory. */
TMM_COST(shared_line, 242.0F)
/* Launches. */
TMM_COST(block, 0.0135F)
TMM_COST(two_panels, 0.418F)
TMM_COST(combining, 1.09F)
TMM_COST(combining_rate, 53300.0F)
TMM_COST(sorting, 0.0494F)
TMM_COST(adding, 0.008F)
/* From up to down. */
TMM_COST(early_rate, 1310000.0F)
TMM_COST(most_early_bytes, 12900.0F)
TMM_COST(crowding, 0.243F)
TMM_COST(most_crowding, 24.3F)
TMM_COST(late_block, 0.0201F)
TMM_COST(late_start, 0.00422F)
