/* The control tokens of the chat formats. */
#pragma once

#define LT_DEEPSEEK_BOS "<｜begin▁of▁sentence｜>"
#define LT_DEEPSEEK_EOS "<｜end▁of▁sentence｜>"
#define LT_DEEPSEEK_USER "<｜User｜>"
#define LT_DEEPSEEK_ASSISTANT "<｜Assistant｜>"
#define LT_DEEPSEEK_IMAGE "<｜deepseek_image｜>"
#define LT_CHATML_START "<|im_start|>"
#define LT_CHATML_END "<|im_end|>"
#define LT_THINK_OPEN "<think>"
#define LT_THINK_CLOSE "</think>"

/* The markup of tool calls. */
#define LT_DSML "｜DSML｜"
#define LT_DSML_OPEN "<" LT_DSML
#define LT_DSML_CLOSE "</" LT_DSML
#define LT_CALLS_BEGIN "<｜tool▁calls▁begin｜>"
#define LT_CALLS_END "<｜tool▁calls▁end｜>"
#define LT_CALL_BEGIN "<｜tool▁call▁begin｜>"
#define LT_CALL_END "<｜tool▁call▁end｜>"
#define LT_CALL_SEPARATOR "<｜tool▁sep｜>"
#define LT_CHATML_CALL_OPEN "<tool_call>"
#define LT_CHATML_CALL_CLOSE "</tool_call>"
