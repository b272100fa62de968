/* Runs a model from C, with its kernel library, on float inputs whose dynamic dims are all 3.
 *
 *   cc tools/run_model.c -I ORT/include -L ORT/lib -lonnxruntime -lm -o run_model
 *   ./run_model model.opt.onnx ./model.opt.so
 *
 * It prints the largest difference between running with the library and without. */
#include <math.h>
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST = 64, DYNAMIC_SIZE = 3 };

static const OrtApi *api;

#define TRY(call)                                            \
  do {                                                       \
    OrtStatus *status = api->call;                           \
    if (status) {                                            \
      fprintf(stderr, "%s\n", api->GetErrorMessage(status)); \
      exit(2);                                               \
    }                                                        \
  } while (0)

static size_t floats_of(OrtValue *value, float **data) {
  OrtTensorTypeAndShapeInfo *info;
  size_t count;
  TRY(GetTensorTypeAndShape(value, &info));
  TRY(GetTensorShapeElementCount(info, &count));
  TRY(GetTensorMutableData(value, (void **)data));
  api->ReleaseTensorTypeAndShapeInfo(info);
  return count;
}

static OrtValue *make_input(OrtSession *session, size_t index, OrtAllocator *allocator) {
  OrtTypeInfo *type;
  const OrtTensorTypeAndShapeInfo *info;
  OrtValue *value;
  int64_t dims[MOST];
  size_t rank;
  float *data;
  TRY(SessionGetInputTypeInfo(session, index, &type));
  TRY(CastTypeInfoToTensorInfo(type, &info));
  TRY(GetDimensionsCount(info, &rank));
  TRY(GetDimensions(info, dims, rank));
  for (size_t axis = 0; axis < rank; axis++)
    dims[axis] = dims[axis] < 0 ? DYNAMIC_SIZE : dims[axis];
  TRY(CreateTensorAsOrtValue(allocator, dims, rank, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &value));
  for (size_t i = floats_of(value, &data); i-- > 0;) data[i] = sinf(1.7f * i + index);
  api->ReleaseTypeInfo(type);
  return value;
}

/* Returns the number of outputs. */
static size_t run(OrtEnv *env, const char *model, const char *library, OrtValue **outputs) {
  OrtSessionOptions *options;
  OrtSession *session;
  OrtAllocator *allocator;
  OrtValue *inputs[MOST];
  char *input_names[MOST], *output_names[MOST];
  size_t input_count, output_count;
  TRY(CreateSessionOptions(&options));
  if (library) TRY(RegisterCustomOpsLibrary_V2(options, library));
  TRY(CreateSession(env, model, options, &session));
  TRY(GetAllocatorWithDefaultOptions(&allocator));
  TRY(SessionGetInputCount(session, &input_count));
  TRY(SessionGetOutputCount(session, &output_count));
  for (size_t i = 0; i < input_count; i++) {
    TRY(SessionGetInputName(session, i, allocator, &input_names[i]));
    inputs[i] = make_input(session, i, allocator);
  }
  for (size_t i = 0; i < output_count; i++)
    TRY(SessionGetOutputName(session, i, allocator, &output_names[i]));
  TRY(Run(session, NULL, (const char **)input_names, (const OrtValue **)inputs, input_count,
          (const char **)output_names, output_count, outputs));
  return output_count;
}

int main(int count, char **arguments) {
  if (count != 3) return fprintf(stderr, "usage: run_model MODEL LIBRARY\n"), 2;
  api = OrtGetApiBase()->GetApi(17);
  OrtEnv *env;
  OrtValue *with[MOST] = {0}, *without[MOST] = {0};
  TRY(CreateEnv(ORT_LOGGING_LEVEL_WARNING, "run_model", &env));
  run(env, arguments[1], NULL, without);
  float largest = 0, *a, *b;
  for (size_t n = run(env, arguments[1], arguments[2], with); n-- > 0;) {
    floats_of(without[n], &b);
    for (size_t i = floats_of(with[n], &a); i-- > 0;)
      largest = fabsf(a[i] - b[i]) <= largest ? largest : fabsf(a[i] - b[i]);
  }
  printf("onnxruntime %s: largest difference %g\n", OrtGetApiBase()->GetVersionString(), largest);
  return !(largest < 1e-4f);
}
